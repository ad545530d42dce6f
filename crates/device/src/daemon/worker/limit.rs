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
    pub fn new(name: &str, state: &SharedState, store: &Store, least: u64) -> Self {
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

    /// Evaluates the limit's formula again if the machine's RAM has changed, by hotplug or ballooning. The
    /// limit never falls below what the device needs to work. A store that is over its new limit accepts no
    /// more data until it is under the limit again.
    pub fn follow_ram(&self) {
        let Ok(_changing) = self.changing.try_lock() else {
            return;
        };
        let (state, ram) = (&self.state, size::total_ram());
        if [0, ram].contains(&state.get(StateField::LimitRam)) {
            return;
        }
        match state
            .limit_formula()
            .map(|formula| amount::parse(&formula, ram))
        {
            Some(Ok(limit)) => self.store.set_limit(Some(limit.max(self.least))),
            Some(Err(why)) => log(
                &self.name,
                format_args!(
                    "the limit is unchanged, because its formula fails for the new amount of RAM: {why}"
                ),
            ),
            None => {}
        }
        state.set(StateField::LimitRam, ram);
    }
}
