//! A seeded simulation of threads that share a store.
//!
//! Whatever copies a page and publishes it later locks a leaf in between. So wherever the store is
//! about to lock a leaf and holds none, the simulation may run other requests, or a step of
//! maintenance, as another thread could. Budgets, flash errors, a full store, freed swap slots and
//! crashes are mixed in. Every read is compared with a model.
//!
//! `RACE_SEEDS=FIRST..END` runs other seeds. `tools/plant-races` checks that it finds known races.

pub mod disk;
mod model;
mod threads;
mod world;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use self::threads::Threads;
use self::world::{Coverage, World};
use crate::store::table::HELD;

const USUAL_SEEDS: &str = "0..3000";

thread_local!(static THREADS: RefCell<Option<Rc<Threads>>> = const { RefCell::new(None) });

/// Lets the simulation's other threads run, if this thread has a simulation and holds no leaf.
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
        let passed = catch_unwind(AssertUnwindSafe(|| World::run(seed, &mut coverage))).is_ok();
        assert!(passed, "repeat it with RACE_SEEDS={seed}..{}", seed + 1);
    }
    println!("seeds {seeds:?}: {coverage:?}");
    if seeds.count() >= 1000 {
        assert!(coverage.len() == world::EVENTS && coverage.values().all(|&count| count >= 20));
    }
}
