//! The services that the worker gives to the front ends, such as waiting for room.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::SystemTime;

use denseram_block::{BlockOperation, Runtime};
use denseram_store::pressure::Decision;
use denseram_store::pressure::tuning::POLL_INTERVAL;

use super::state::WorkerState;

impl Runtime for WorkerState {
    fn prepare_thread(&self) {
        self.role.prepare_serving_thread();
    }

    fn wait_for_room(&self) -> bool {
        loop {
            let verdict = self.store.decide(SystemTime::now());
            self.role.note_verdict(verdict);
            match verdict.decision {
                Decision::Retry => return true,
                Decision::Wait | Decision::Reclaim => sleep(POLL_INTERVAL),
                Decision::Refuse if self.role.relax_bound() => {
                    sleep(POLL_INTERVAL);
                    return true;
                }
                Decision::Refuse => {
                    self.refusals.fetch_add(1, SeqCst);
                    return false;
                }
            }
        }
    }

    fn has_room_for(&self, bytes: u64) -> bool {
        self.monitor.update();
        self.store.frames().room().free_bytes() >= bytes
    }

    fn note_change(&self, operation: BlockOperation, bytes: u64) {
        self.role.note_change(operation, bytes);
    }

    fn note_first_page(&self, has_swap_header: bool) {
        if self.record.may_become_swap() {
            self.follow_swap_header(has_swap_header);
        }
    }
}
