//! One sub-pool's state, and the permits that it gives.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::table::{Facts, Life, Operation, Sleep, Verdict};
use crate::error::Error;
use crate::sync::atomic::AtomicU8;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::sync::process::{between_forks, in_each_child};
use crate::sync::{Condvar, Mutex, Padded, lock_std, model_is_failing, push_pruning};

// The bits of the word that the fast paths read. Any of them sends an allocation to the slow path.
const CLOSED: u8 = 1;
const RETIRED: u8 = 1 << 1;
const INHERITED: u8 = 1 << 2;
const NOT_AWAKE: u8 = 1 << 3;
const ROUTED: u8 = 1 << 4;
const OBSERVED: u8 = 1 << 5;
const NOTES_SIZES: u8 = 1 << 6;

/// What is settled about a sub-pool when it is made.
#[derive(Clone, Copy, Default)]
pub(crate) struct Setup {
    /// A log or a trace must see each call.
    pub(crate) is_observed: bool,
    /// The size of each request is kept for lookups.
    pub(crate) notes_sizes: bool,
    /// A forked child would get no copy of its memory, but the parent's own.
    pub(crate) is_shared_by_forks: bool,
}

pub(crate) struct State {
    /// The facts in short, for those who must not take a lock. It is written under their lock, but
    /// for the mark of a forked child, where a thread that no longer exists may hold that lock.
    word: Padded<AtomicU8>,
    /// The bits that never change.
    constant: u8,
    facts: Mutex<Facts>,
    changed: Condvar,
}

/// The right to carry out an operation. The state counts it until it is dropped.
#[must_use]
pub(crate) struct Permit {
    state: Arc<State>,
    operation: Operation,
    /// Whether the sub-pool is falling asleep or waking until this is dropped.
    is_moving: bool,
    /// Of a sleep or a wake: whether the memory is away. The sub-pool is asleep afterwards if so.
    pub(crate) is_away: bool,
}

impl State {
    pub(crate) fn new(setup: Setup) -> Arc<Self> {
        let constant = bit(OBSERVED, setup.is_observed) | bit(NOTES_SIZES, setup.notes_sizes);
        let (word, facts, changed) =
            (Padded(AtomicU8::new(constant)), Mutex::default(), Condvar::default());
        let state = Arc::new(Self { word, constant, facts, changed });
        if setup.is_shared_by_forks && !cfg!(loom) {
            mark_in_children(&state);
        }
        state
    }

    #[inline(always)]
    fn has_any(&self, bits: u8) -> bool {
        self.word.load(Acquire) & bits != 0
    }

    /// Whether the fast paths may allocate.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        !self.has_any(u8::MAX)
    }

    /// Whether a free has nothing to do but put its block back.
    #[inline(always)]
    pub(crate) fn frees_plainly(&self) -> bool {
        !self.has_any(OBSERVED | INHERITED)
    }

    #[inline(always)]
    pub(crate) fn is_observed(&self) -> bool {
        self.constant & OBSERVED != 0
    }

    /// An owner asks this under its own lock. Whoever retires the sub-pool takes each of those locks
    /// afterwards, so it finds whatever an owner has kept in the belief that it was not.
    #[inline(always)]
    pub(crate) fn is_retired(&self) -> bool {
        self.has_any(RETIRED)
    }

    /// Whether this is a forked child, and the memory is the parent's.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.has_any(INHERITED)
    }

    pub(crate) fn has_routes(&self) -> bool {
        self.has_any(ROUTED)
    }

    pub(crate) fn is_awake(&self) -> bool {
        !self.has_any(NOT_AWAKE)
    }

    /// Whether `operation` would be admitted, now or after a wait. It gives no permit.
    pub(crate) fn check(&self, operation: Operation) -> Result<(), Error> {
        let is_usual = !self.has_any(CLOSED | INHERITED | NOT_AWAKE);
        if is_usual && matches!(operation, Operation::Allocate | Operation::Drain) {
            return Ok(());
        }
        self.check_not_inherited(operation)?;
        self.facts.lock().verdict(operation).refusal()
    }

    fn check_not_inherited(&self, operation: Operation) -> Result<(), Error> {
        match self.is_inherited() {
            true => {
                Facts { life: Life::Inherited, ..Facts::default() }.verdict(operation).refusal()
            }
            false => Ok(()),
        }
    }

    /// Admits an operation, or says why not. A sleep begins only once no thread is growing the
    /// sub-pool, and none can begin to while it waits for that.
    pub(crate) fn admit(self: &Arc<Self>, operation: Operation) -> Result<Permit, Error> {
        self.check_not_inherited(operation)?;
        let mut facts = self.facts.lock();
        loop {
            match facts.verdict(operation) {
                Verdict::Admit => break,
                Verdict::Wait => facts = self.changed.wait(facts),
                Verdict::Refuse(error) => return Err(error),
            }
        }
        let is_away = facts.sleep == Sleep::Asleep;
        facts.permits(operation).into_iter().for_each(|count| *count += 1);
        let before = facts.sleep;
        match operation {
            Operation::Sleep => facts.sleep = Sleep::FallingAsleep,
            Operation::Wake if is_away => facts.sleep = Sleep::Waking,
            Operation::Remove => facts.life = facts.life.max(Life::Removed),
            _ => {}
        }
        let is_moving = facts.sleep != before;
        self.publish(&facts);
        while operation == Operation::Sleep && facts.growing > 0 {
            facts = self.changed.wait(facts);
        }
        Ok(Permit { state: self.clone(), operation, is_moving, is_away })
    }

    /// Moves the sub-pool's life on to `life`, unless it is further already.
    pub(crate) fn advance(&self, life: Life) -> Result<(), Error> {
        self.check_not_inherited(Operation::Drain)?;
        let mut facts = self.facts.lock();
        facts.life = facts.life.max(life);
        self.publish(&facts);
        Ok(())
    }

    fn publish(&self, facts: &Facts) {
        let word = self.constant
            | bit(CLOSED, facts.life >= Life::Closed)
            | bit(RETIRED, facts.life >= Life::Retired)
            | bit(NOT_AWAKE, facts.sleep != Sleep::Awake)
            | bit(ROUTED, facts.routes > 0);
        // A needless write would take the cache line from every thread.
        if self.word.load(Acquire) != word {
            self.word.store(word, Release);
        }
    }
}

fn bit(bit: u8, is_set: bool) -> u8 {
    if is_set { bit } else { 0 }
}

impl Verdict {
    fn refusal(self) -> Result<(), Error> {
        if let Self::Refuse(error) = self { Err(error) } else { Ok(()) }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if model_is_failing() || self.state.is_inherited() {
            return;
        }
        let mut facts = self.state.facts.lock();
        facts.permits(self.operation).into_iter().for_each(|count| *count -= 1);
        let may_have_waiters = matches!(facts.sleep, Sleep::FallingAsleep | Sleep::Waking);
        if self.is_moving {
            facts.sleep = if self.is_away { Sleep::Asleep } else { Sleep::Awake };
        }
        self.state.publish(&facts);
        if may_have_waiters {
            self.state.changed.notify_all();
        }
    }
}

/// Has `state` become [inherited](Life::Inherited) in each child that this process forks.
fn mark_in_children(state: &Arc<State>) {
    static STATES: std::sync::Mutex<VecDeque<Weak<State>>> = std::sync::Mutex::new(VecDeque::new());

    extern "C" fn mark() {
        for state in lock_std(&STATES).drain(..).filter_map(|state| state.upgrade()) {
            state.word.fetch_or(INHERITED, Release);
        }
    }
    // Not a `Once`, which a fork could leave running. Marking twice does no harm.
    static HAS_HANDLER: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    if !HAS_HANDLER.load(Acquire) {
        in_each_child(mark);
        HAS_HANDLER.store(true, Release);
    }
    let is_alive = |other: &Weak<State>| other.strong_count() > 0;
    between_forks(|| push_pruning(&mut lock_std(&STATES), Arc::downgrade(state), is_alive));
}
