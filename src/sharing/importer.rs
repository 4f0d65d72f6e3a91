//! Opening other processes' blocks.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use hashbrown::HashMap;

use super::handle::Handle;
use super::wire::{BATCH, Message, Socket, has_timed_out, kind, lacks_descriptors};
use crate::abilities::share;
use crate::contract::sharing::Piece;
use crate::error::{Error, ErrorKind};
use crate::manager::SubPoolHandle;
use crate::map::Spanless;
use crate::sync::lock_std as lock;

/// Opens exported blocks through the provider of one sub-pool, which is of the exporter's kind.
///
/// The [module](crate::sharing) shows how to pass a block to another process.
///
/// It maps a region, or a run of pages, once for all the blocks that it has open there. That memory
/// is the exporter's, and does not count towards this manager. Clones are the same importer.
#[derive(Clone)]
pub struct Importer(Arc<Shared>);

struct Shared {
    pool: SubPoolHandle,
    /// By exporter.
    connections: Mutex<HashMap<u64, Weak<Connection>>>,
}

/// It closes with its last block.
struct Connection {
    pool: SubPoolHandle,
    /// Held for a whole open or close, so that the exporter lets go of no block while its memory is in `windows`.
    state: Mutex<State>,
}

struct State {
    socket: Socket,
    /// Set once an answer is overdue, after which nothing more is asked. The socket stays open, so an
    /// exporter that was only slow keeps the blocks until the last of them is closed here.
    is_silent: Cell<bool>,
    /// What is mapped, by its addresses in the exporter, each with how many open blocks are in it.
    windows: HashMap<Range<usize>, (NonNull<u8>, usize)>,
}

// SAFETY: the pointers are only addresses with provenance.
unsafe impl Send for State {}

impl Importer {
    /// An importer whose blocks lookup reports under the key and the manager of `sub_pool`.
    pub fn new(sub_pool: SubPoolHandle) -> Self {
        Self(Arc::new(Shared { pool: sub_pool, connections: Mutex::default() }))
    }

    /// Opens the block that `handle` names. It is the exporter's task to finish its work on the
    /// block first, and the caller's to keep their uses in order.
    ///
    /// # Errors
    ///
    /// A handle that is cut short, stale, or of another user or kind of provider, is
    /// [`InvalidHandle`](ErrorKind::InvalidHandle). So is one whose exporter does not answer in 5 seconds.
    pub fn open(&self, handle: &[u8]) -> Result<Imported, Error> {
        let opened = Handle::parse(handle)
            .and_then(|handle| self.connection(handle.exporter)?.open(handle.export));
        opened.map_err(|error| error.context("cannot open a shared block"))
    }

    fn connection(&self, exporter: u64) -> Result<Arc<Connection>, Error> {
        let mut connections = lock(&self.0.connections);
        let known = connections.get(&exporter).and_then(Weak::upgrade);
        if let Some(connection) = known.filter(|known| lock(&known.state).is_usable()) {
            return Ok(connection);
        }
        let socket = Socket::connect(exporter)?;
        let state =
            Mutex::new(State { socket, is_silent: Cell::new(false), windows: HashMap::new() });
        let connection = Arc::new(Connection { pool: self.0.pool.clone(), state });
        connections.retain(|_, other| other.strong_count() > 0);
        connections.insert(exporter, Arc::downgrade(&connection));
        Ok(connection)
    }
}

impl State {
    fn is_usable(&self) -> bool {
        !self.is_silent.get() && !self.socket.is_parents()
    }

    fn ask(&self, kind: u64, export: u64, [address, count]: [usize; 2]) -> Result<Message, Error> {
        let stale =
            |why| Error::new(ErrorKind::InvalidHandle, format!("the handle is stale: {why}"));
        let silent = || stale("its exporter does not answer");
        if self.is_silent.get() {
            return Err(silent());
        }
        let sent = self.socket.send(&Message::new(kind, [export, address as u64, count as u64, 0]));
        let answer = sent.ok().map(|()| self.socket.receive()).transpose();
        if answer.as_ref().is_err_and(has_timed_out) {
            self.is_silent.set(true);
            return Err(silent());
        }
        match answer?.flatten().ok_or_else(|| stale("its exporter has gone"))? {
            answer if answer.kind == kind::ANSWER => Ok(answer),
            answer if answer.kind == kind::STALE => Err(stale("the block is no longer exported")),
            answer => {
                let message =
                    format!("the exporter failed: {}", String::from_utf8_lossy(&answer.bytes));
                Err(Error::new(ErrorKind::Provider, message))
            }
        }
    }

    /// The pieces that fill `addresses`, which are asked for a batch at a time.
    fn pieces(
        &self,
        export: u64,
        mut addresses: Range<usize>,
    ) -> impl Iterator<Item = Result<Piece, Error>> {
        let (mut batch, mut count) = (Vec::new().into_iter(), BATCH);
        let mut next = move |rest: &mut Range<usize>| {
            while batch.len() == 0 {
                match self.ask(kind::PIECES, export, [rest.start, count]) {
                    Err(error) if count > 1 && lacks_descriptors(&error) => count /= 2,
                    answer => {
                        batch = answer?.into_pieces().into_iter();
                        break;
                    }
                }
            }
            let fits = |Piece { addresses, .. }: &Piece| {
                addresses.start == rest.start && !addresses.is_empty() && addresses.end <= rest.end
            };
            let misfit =
                || Error::new(ErrorKind::Provider, "the exporter's pieces do not fit together");
            let piece = batch.next().filter(fits).ok_or_else(misfit)?;
            rest.start = piece.addresses.end;
            Ok(piece)
        };
        std::iter::from_fn(move || (!addresses.is_empty()).then(|| next(&mut addresses)))
    }
}

impl Connection {
    fn open(self: Arc<Self>, export: u64) -> Result<Imported, Error> {
        let mut state = lock(&self.state);
        let [start, end, first, last] =
            state.ask(kind::OPEN, export, [0; 2])?.numbers.map(|end| end as usize);
        let (window, pool) = (first..last, self.pool.pool());
        let base = match state.windows.get(&window) {
            _ if ![first, start, end, last].is_sorted() || start == end => {
                Err(Error::new(ErrorKind::Provider, "the exporter's block is not in its pieces"))
            }
            Some(&(base, _)) => Ok(base),
            None => {
                let mut pieces = state.pieces(export, window.clone());
                // SAFETY: the exporter keeps these pieces until it is told that the block is closed.
                share(pool, |sharing| unsafe { sharing.import(window.len(), &mut pieces) })
            }
        };
        let base = base.inspect_err(|_| _ = state.ask(kind::CLOSE, export, [0; 2]))?;
        state.windows.entry(window.clone()).or_insert((base, 0)).1 += 1;
        drop(state);
        let (ptr, size) = (base.map_addr(|base| base.saturating_add(start - first)), end - start);
        let (region, label_set) = ((base, window.len()), pool.labels.as_ptr());
        pool.backing.map.spanless.add(Spanless {
            base: ptr,
            size,
            region,
            label_set,
            is_imported: true,
        });
        Ok(Imported { connection: Some(self), export, window, ptr, size })
    }
}

/// Another process's block. Dropping it closes it, so all work on it must be done by then.
#[must_use = "dropping an imported block closes it"]
pub struct Imported {
    /// `None` once it is closed.
    connection: Option<Arc<Connection>>,
    export: u64,
    window: Range<usize>,
    ptr: NonNull<u8>,
    size: usize,
}

// SAFETY: nothing is read through the pointer.
unsafe impl Send for Imported {}
// SAFETY: as for `Send`.
unsafe impl Sync for Imported {}

impl Imported {
    /// The block's first byte, in this process.
    pub fn as_ptr(&self) -> *mut u8 {
        self.ptr.as_ptr()
    }

    /// The block's first byte, in this process.
    pub fn as_non_null(&self) -> NonNull<u8> {
        self.ptr
    }

    /// The usable size.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Closes the block as drop does, and returns the provider's error. Once it has returned, the
    /// exporter knows.
    pub fn close(mut self) -> Result<(), Error> {
        self.connection.take().map_or(Ok(()), |connection| self.close_on(&connection))
    }

    fn close_on(&self, connection: &Connection) -> Result<(), Error> {
        let (pool, mut state) = (connection.pool.pool(), lock(&connection.state));
        pool.backing.map.spanless.remove(self.ptr.addr().get());
        let (base, blocks) =
            state.windows.remove(&self.window).expect("an open block has a window");
        state.windows.extend((blocks > 1).then(|| (self.window.clone(), (base, blocks - 1))));
        // SAFETY: that was the last block in it.
        let unmap = || share(pool, |sharing| unsafe { sharing.close(base, self.window.len()) });
        let unmapped = if blocks == 1 && !pool.budget().is_abandoned() { unmap() } else { Ok(()) };
        // An exporter that has gone need not be told.
        let _ = state.ask(kind::CLOSE, self.export, [0; 2]);
        unmapped
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.pool.pool().budget().note(self.close_on(&connection));
        }
    }
}

impl fmt::Debug for Importer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Importer").finish_non_exhaustive()
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Imported").field("ptr", &self.ptr).field("size", &self.size).finish()
    }
}
