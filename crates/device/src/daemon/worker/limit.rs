//! Changes the memory limit: when a user asks, or when the limit is a formula and the machine's RAM
//! changes.

use std::sync::Mutex;

use denseram_linux::{Unpoisoned, log};
use denseram_size as size;
use denseram_store::Store;

use crate::amount;
use crate::daemon::shared_state::{SharedState, StateField};

pub struct Limit {
    name: String,
    state: SharedState,
    store: Store,
    /// The smallest limit with which the device can work.
    least: u64,
    /// Makes the limit and its formula change together.
    changing: Mutex<()>,
}

impl Limit {
    /// Raises the store's limit to `least` if it is lower, as it can be after an upgrade. The store would
    /// otherwise have no room for data.
    pub fn new(name: &str, state: &SharedState, store: &Store, least: u64) -> Self {
        if state.0.limit().is_some_and(|limit| limit < least) {
            store.set_limit(Some(least));
            log(
                name,
                format_args!(
                    "the limit is raised to {}, the least that this device needs",
                    size::format(least)
                ),
            );
        }
        Self {
            name: name.into(),
            state: state.clone(),
            store: store.clone(),
            least,
            changing: Mutex::default(),
        }
    }

    pub fn set(&self, limit: Option<u64>, formula: Option<&str>) {
        let _changing = self.changing.lock().unpoisoned();
        self.state
            .set_limit_formula(limit.and(formula), size::total_ram());
        self.store.set_limit(limit);
    }

    /// The limit for the machine's present amount of RAM. An idle store gets this limit only when it is next
    /// used.
    pub fn current(&self) -> Option<u64> {
        let changed = self.for_changed_ram(size::total_ram());
        changed.and_then(Result::ok).or(self.state.0.limit())
    }

    /// Gives the store a new limit if the machine's RAM has changed, by hotplug or ballooning. A store that is
    /// over its new limit accepts no more data until it is under the limit again.
    pub fn follow_ram(&self) {
        let Ok(_changing) = self.changing.try_lock() else {
            return;
        };
        let ram = size::total_ram();
        match self.for_changed_ram(ram) {
            Some(Ok(limit)) => self.store.set_limit(Some(limit)),
            Some(Err(why)) => log(
                &self.name,
                format_args!(
                    "the limit is unchanged, because its formula fails for the new amount of RAM: {why}"
                ),
            ),
            None => return,
        }
        self.state.set(StateField::LimitRam, ram);
    }

    /// Evaluates the limit's formula for `ram` bytes. `None` if there is no formula, or if the store's limit is
    /// already for that amount. The result is never below what the device needs to work.
    fn for_changed_ram(&self, ram: u64) -> Option<Result<u64, String>> {
        if [0, ram].contains(&self.state.get(StateField::LimitRam)) {
            return None;
        }
        let limit = amount::parse(&self.state.limit_formula()?, ram);
        Some(limit.map(|limit| limit.max(self.least)))
    }
}
