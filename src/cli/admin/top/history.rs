//! Keeps recent readings of each device for `top`, and computes rates from them.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use denseram_block::Traffic;
use denseram_device::Status;

use crate::cli::admin::readings::Reading;

/// The number of chart points kept for each device: five minutes at the default interval.
const KEPT_POINTS: usize = 300;

/// The history of every device in the latest sample, and the name of the device on screen.
pub struct Dashboard {
    pub devices: BTreeMap<String, DeviceHistory>,
    /// False until the first readings arrive. Until then, an empty `devices` does not mean that there are none.
    pub has_readings: bool,
    chosen: Option<String>,
}

/// The recent readings of one device.
#[derive(Default)]
pub struct DeviceHistory {
    /// The latest status that the device returned.
    pub status: Status,
    /// The error from the latest status request, if that request failed.
    pub error: Option<String>,
    pub points: VecDeque<HistoryPoint>,
    /// The rates of reads, writes and discards between the last two readings.
    pub rates: [Rate; 3],
    /// Bytes a second written to the backing store.
    pub flash_rate: f64,
}

pub struct HistoryPoint {
    pub time: Instant,
    pub data_bytes: u64,
    pub memory_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub requests: f64,
    pub bytes: f64,
    /// The mean latency of the timed requests. `None` if no request was timed in the interval.
    pub latency: Option<Duration>,
}

impl Dashboard {
    pub fn new(chosen: Option<String>) -> Self {
        Self {
            devices: BTreeMap::new(),
            has_readings: false,
            chosen,
        }
    }

    pub fn record(&mut self, time: Instant, readings: Vec<Reading>) {
        self.has_readings = true;
        let mut known = std::mem::take(&mut self.devices);
        for (name, status) in readings {
            let mut history = known.remove(&name).unwrap_or_default();
            history.error = status.as_ref().err().map(|error| format!("{error:#}"));
            if let Ok(status) = status {
                history.record(time, status);
            }
            self.devices.insert(name, history);
        }
    }

    /// The index of the device on screen, or 0 if the chosen device no longer exists.
    pub fn selected(&self) -> usize {
        self.devices
            .keys()
            .position(|name| Some(name) == self.chosen.as_ref())
            .unwrap_or(0)
    }

    pub fn select_by(&mut self, step: isize) {
        let index =
            (self.selected() as isize + step).checked_rem_euclid(self.devices.len() as isize);
        if let Some(index) = index {
            self.chosen = self.devices.keys().nth(index as usize).cloned();
        }
    }
}

impl DeviceHistory {
    fn record(&mut self, time: Instant, status: Status) {
        if let Some(last) = self.points.back() {
            let seconds = time.duration_since(last.time).as_secs_f64();
            let (old, new) = (traffic(&self.status), traffic(&status));
            // The request counters restart at zero when the worker process is replaced.
            let restarted = self.status.worker_pid != status.worker_pid;
            let old = if restarted { Default::default() } else { old };
            self.rates = std::array::from_fn(|kind| Rate::between(old[kind], new[kind], seconds));
            let written = status
                .backing_written_bytes
                .saturating_sub(self.status.backing_written_bytes);
            self.flash_rate = written as f64 / seconds;
        }
        if self.points.len() == KEPT_POINTS {
            self.points.pop_front();
        }
        let Status {
            data_bytes,
            memory_bytes,
            ..
        } = status;
        self.points.push_back(HistoryPoint {
            time,
            data_bytes,
            memory_bytes,
        });
        self.status = status;
    }
}

/// The request counters for reads, writes and discards, in the order of [`DeviceHistory::rates`].
pub fn traffic(status: &Status) -> [Traffic; 3] {
    [status.reads, status.writes, status.discards]
}

impl Rate {
    fn between(old: Traffic, new: Traffic, seconds: f64) -> Self {
        let rise = |field: fn(&Traffic) -> u64| field(&new).saturating_sub(field(&old));
        let mean = rise(|t| t.timed_nanoseconds).checked_div(rise(|t| t.timed_requests));
        Self {
            requests: rise(|t| t.requests) as f64 / seconds,
            bytes: rise(|t| t.bytes) as f64 / seconds,
            latency: mean.map(Duration::from_nanos),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_cover_the_last_interval_and_survive_a_new_worker() {
        let (mut watch, began) = (Dashboard::new(None), Instant::now());
        let mut read = |second, worker_pid, requests, timed_nanoseconds| {
            let (bytes, timed_requests) = (requests * 4096, requests / 10);
            let reads = Traffic {
                requests,
                bytes,
                timed_requests,
                timed_nanoseconds,
                errors: 0,
            };
            let status = Status {
                worker_pid,
                reads,
                ..Status::default()
            };
            watch.record(
                began + Duration::from_secs(second),
                vec![("a".into(), Ok(status))],
            );
            watch.devices["a"].rates[0]
        };
        assert_eq!(read(0, 7, 1000, 900_000), Rate::default());
        let latency = Some(Duration::from_micros(5));
        assert_eq!(
            read(2, 7, 1200, 1_000_000),
            Rate {
                requests: 100.0,
                bytes: 409_600.0,
                latency
            }
        );
        assert_eq!(read(3, 8, 30, 0).requests, 30.0);
    }
}
