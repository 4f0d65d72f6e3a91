//! The states of a sub-pool, and which operations each admits.
//!
//! ```text
//!  life:   open --> removed --> closed --> retired        any of them --fork--> inherited
//!
//!  sleep:  awake --> falling asleep --> asleep --> waking --> awake
//!            ^             |              ^          |
//!            +---fails-----+              +--fails---+
//! ```
//!
//! The two are apart because a sub-pool that sleeps can be closed, and its blocks must still wake.

use crate::error::{Error, ErrorKind};

/// It only ever moves on, and may skip steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Life {
    #[default]
    Open,
    /// Its key no longer leads to it, and its handles still work.
    Removed,
    /// It refuses to allocate, and keeps its memory.
    Closed,
    /// It refuses to allocate, and gives memory back as soon as that is idle.
    Retired,
    /// This is a forked child, and the memory is the parent's.
    Inherited,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Sleep {
    #[default]
    Awake,
    FallingAsleep,
    Asleep,
    Waking,
}

/// All that there is to a state. Each count is of the permits for one operation.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Facts {
    pub(super) life: Life,
    pub(super) sleep: Sleep,
    pub(super) growing: usize,
    pub(super) routes: usize,
    pub(super) exports: usize,
    pub(super) private_pools: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Handing out memory that the sub-pool has.
    Allocate,
    /// Getting memory from the provider, or moving pages; also making a growable block, and committing.
    Grow,
    /// Taking back freed blocks and decommitted ranges, and releasing idle memory.
    Drain,
    /// Sending some of its callers elsewhere.
    Route,
    /// Having a private pool, whose routes start here.
    AddPrivatePool,
    Export,
    Sleep,
    Wake,
    /// Taking it from under its key.
    Remove,
}

pub(super) enum Verdict {
    Admit,
    /// Another thread is putting the sub-pool to sleep or waking it. Ask again when that has ended.
    Wait,
    Refuse(Error),
}

impl Facts {
    /// The table. The first row that matches counts.
    pub(super) fn verdict(&self, operation: Operation) -> Verdict {
        use Operation as Op;

        let refuse = |why| Verdict::Refuse(Error::new(ErrorKind::Unsupported, why));
        match (operation, self.life, self.sleep) {
            (_, Life::Inherited, _) => refuse("the sub-pool belongs to the parent process"),
            (Op::Drain | Op::Route, ..) => Verdict::Admit,

            (Op::Allocate | Op::Grow | Op::AddPrivatePool, Life::Closed | Life::Retired, _) => {
                Verdict::Refuse(Error::closed())
            }
            (Op::AddPrivatePool, Life::Removed, _) => refuse("the key has been removed"),
            (Op::AddPrivatePool, ..) => Verdict::Admit,

            (Op::Sleep | Op::Wake, _, Sleep::FallingAsleep | Sleep::Waking) => Verdict::Wait,
            (Op::Sleep, ..) if self.exports > 0 => refuse("a block of the sub-pool is exported"),
            (Op::Sleep | Op::Wake, ..) => Verdict::Admit,

            // The routes to it would be lost.
            (Op::Remove, ..) if self.private_pools > 0 => refuse("the key has a private pool"),
            (Op::Allocate | Op::Grow | Op::Export | Op::Remove, _, Sleep::Awake) => Verdict::Admit,
            // After a removal, nothing might be left that could wake its blocks.
            (Op::Allocate | Op::Grow | Op::Export | Op::Remove, ..) => {
                Verdict::Refuse(Error::new(ErrorKind::Asleep, "the sub-pool is asleep"))
            }
        }
    }

    /// The count of the permits for `operation`, if those are counted.
    pub(super) fn permits(&mut self, operation: Operation) -> Option<&mut usize> {
        match operation {
            Operation::Grow => Some(&mut self.growing),
            Operation::Route => Some(&mut self.routes),
            Operation::Export => Some(&mut self.exports),
            Operation::AddPrivatePool => Some(&mut self.private_pools),
            _ => None,
        }
    }
}
