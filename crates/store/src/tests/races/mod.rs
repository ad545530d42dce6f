//! A seeded simulation of threads that share a store.
//!
//! Any code that copies a page and publishes the copy later must lock a leaf in between. So each point where
//! the store is about to lock a leaf, and holds none, is a *race point*. There the simulation may run other
//! requests or a maintenance step, as another thread could. Write budgets, flash errors, a full store, dead
//! pages and crashes are mixed in. Every read is compared with a model.
//!
//! `RACE_SEEDS=FIRST..END` runs other seeds. `tools/tests/plant-races` checks that the simulation finds known
//! races.

pub mod disk;
mod model;
mod threads;
mod world;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use self::threads::Threads;
use self::world::{Coverage, RaceWorld};
use crate::table::HELD;

const USUAL_SEEDS: &str = "0..1500";

thread_local!(static THREADS: RefCell<Option<Rc<Threads>>> = const { RefCell::new(None) });

/// Lets the other simulated threads run. It does nothing outside a simulation, or while a leaf is locked.
pub fn race_point() {
    if HELD.get() == 0
        && let Some(threads) = THREADS.with_borrow(Clone::clone)
    {
        threads.interrupt();
    }
}

#[test]
fn every_read_agrees_with_the_model() {
    let seeds = std::env::var("RACE_SEEDS").unwrap_or(USUAL_SEEDS.into());
    let (first, end) = seeds.split_once("..").expect("RACE_SEEDS is FIRST..END");
    let seeds: std::ops::Range<u64> = first.parse().unwrap()..end.parse().unwrap();
    let mut coverage = Coverage::default();
    for seed in seeds.clone() {
        let passed = catch_unwind(AssertUnwindSafe(|| RaceWorld::run(seed, &mut coverage))).is_ok();
        assert!(passed, "repeat it with RACE_SEEDS={seed}..{}", seed + 1);
    }
    println!("seeds {seeds:?}: {coverage:?}");
    if seeds.count() >= 1000 {
        assert!(coverage.len() == world::EVENTS && coverage.values().all(|&count| count >= 20));
    }
}
