//! Nodes that are recycled as their own type and freed only with their owner.

use std::ptr::NonNull;

/// Owns nodes that lock-free readers may still reach after they have been put back.
pub(super) struct Recycler<T> {
    all: Vec<NonNull<T>>,
    spare: Vec<NonNull<T>>,
}

// SAFETY: it owns its nodes as boxes would, and they are shared between threads.
unsafe impl<T: Send + Sync> Send for Recycler<T> {}

impl<T> Default for Recycler<T> {
    fn default() -> Self {
        Self { all: Vec::new(), spare: Vec::new() }
    }
}

impl<T> Recycler<T> {
    /// A node that is valid until the recycler is dropped: a new one, or one as it was put back.
    pub(super) fn take(&mut self, new: impl FnOnce() -> Box<T>) -> NonNull<T> {
        self.spare.pop().unwrap_or_else(|| {
            let node = NonNull::from(Box::leak(new()));
            self.all.push(node);
            node
        })
    }

    pub(super) fn put(&mut self, node: NonNull<T>) {
        self.spare.push(node);
    }
}

impl<T> Drop for Recycler<T> {
    fn drop(&mut self) {
        for node in self.all.drain(..) {
            // SAFETY: it came from a box, and readers keep the recycler's owner alive.
            drop(unsafe { Box::from_raw(node.as_ptr()) });
        }
    }
}
