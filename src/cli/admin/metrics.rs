//! `denseram metrics`: prints device statistics in Prometheus's text format.
//!
//! Dashboards depend on the names and labels, so never rename or remove one.

use std::fmt::Display;
use std::process::ExitCode;

use denseram_block::Traffic;
use denseram_device::{Status, TIERS, TierStatus};

use super::readings::{Reading, read_all_once};
use crate::cli::output::{print, print_message};

/// A metric: its name without `denseram_`, its help text, and a function that reads its value. A name that
/// ends in `_total` is a counter.
type Metric<T, V> = (&'static str, &'static str, fn(&T) -> V);

#[rustfmt::skip]
const OF_DEVICE: &[Metric<Status, Option<u64>>] = &[
    ("size_bytes", "Capacity.", |s| Some(s.size_bytes)),
    ("data_bytes", "Live data, uncompressed, wherever it is.", |s| Some(s.data_bytes)),
    ("compressed_bytes", "Compressed data in RAM.", |s| Some(s.compressed_bytes)),
    ("memory_bytes", "All RAM used by the device.", |s| Some(s.memory_bytes)),
    ("peak_memory_bytes", "The most RAM that the device has used.", |s| Some(s.peak_memory_bytes)),
    ("limit_bytes", "The limit on the device's RAM.", |s| s.limit_bytes),
    ("available_bytes", "Free space on a mounted disk.", |s| Some(s.space?.available_bytes)),
    ("used_bytes", "Space used by a mounted disk's files.", |s| Some(s.space?.used_bytes)),
    ("inodes", "Total inodes of a mounted disk.", |s| Some(s.space?.inodes)),
    ("available_inodes", "Free inodes of a mounted disk.", |s| Some(s.space?.available_inodes)),
    ("dictionaries", "Trained dictionaries in use.", |s| Some(s.dictionaries)),
    ("clients", "Connected NBD clients.", |s| Some(s.clients)),
    ("warnings", "Warnings that status shows.", |s| Some(s.warnings.len() as u64)),
    ("free_slot_probe", "1 if swap learns of every freed slot.",
        |s| s.free_slots.as_ref().map(|way| u64::from(way == "probe"))),
    ("backlog_bytes", "Data that will be recompressed once it is idle.", |s| Some(s.backlog_bytes)),
    ("moved_objects_total", "Objects moved by compaction.", |s| Some(s.moved_objects)),
    ("damaged_reads_total", "Times that a page failed its check.", |s| Some(s.damaged_reads)),
    ("oom_kills_total", "Times that the device started the OOM killer.", |s| Some(s.oom_kills)),
    ("restarts_total", "Workers replaced, upgrades included.", |s| Some(s.restarts)),
    ("last_sync_timestamp_seconds", "When a kept directory was last synced.",
        |s| Some(s.persist.as_ref()?.last_sync)),
    ("synced_bytes_total", "Bytes of file data written by syncs.",
        |s| Some(s.persist.as_ref()?.synced_bytes)),
];

#[rustfmt::skip]
const OF_BACKING: &[Metric<Status, Option<u64>>] = &[
    ("backing_size_bytes", "The backing store's capacity.", |s| Some(s.backing_size_bytes)),
    ("backing_bytes", "Live records in the backing store.", |s| Some(s.backing_bytes)),
    ("backing_written_bytes_total", "Bytes written to the backing store.",
        |s| Some(s.backing_written_bytes)),
    ("backing_collected_bytes_total", "Bytes written to the backing store by garbage collection.",
        |s| Some(s.backing_collected_bytes)),
    ("backing_written_today_bytes", "Bytes charged to today's write budget.",
        |s| Some(s.backing_written_today_bytes)),
    ("write_budget_bytes", "The daily limit on writes to the backing store.", |s| s.write_budget_bytes),
    ("backing_read_pages_total", "Pages read from the backing store.",
        |s| Some(s.backing_read_pages)),
    ("backing_errors_total", "Failed reads and writes of the backing store.",
        |s| Some(s.backing_errors)),
];

#[rustfmt::skip]
const OF_TIER: &[Metric<TierStatus, u64>] = &[
    ("tier_pages", "Pages of 4 KiB in a tier.", |tier| tier.pages),
    ("tier_bytes", "Bytes used to store a tier's pages.", |tier| tier.bytes),
];

#[rustfmt::skip]
const OF_OPERATION: &[Metric<Traffic, u64>] = &[
    ("requests_total", "Requests that succeeded.", |traffic| traffic.requests),
    ("request_bytes_total", "Bytes in requests that succeeded.", |traffic| traffic.bytes),
    ("request_errors_total", "Requests that failed.", |traffic| traffic.errors),
];

/// Prints all metrics. A device that does not answer is reported as `denseram_up 0`, and the command still
/// succeeds.
pub fn run() -> anyhow::Result<ExitCode> {
    let readings = read_all_once()?;
    for (name, status) in &readings {
        if let Err(error) = status {
            print_message(format!("{name}: {error:#}"));
        }
    }
    print(&render(&readings))?;
    Ok(ExitCode::SUCCESS)
}

fn render(readings: &[Reading]) -> String {
    let devices = || {
        readings
            .iter()
            .filter_map(|(_, status)| status.as_ref().ok())
    };
    let mut page = MetricsWriter::default();
    page.family("up", "1 if the device answered.");
    for (name, status) in readings {
        page.sample("", name, &[], u8::from(status.is_ok()));
    }
    page.family("device_info", "What the device is; always 1.");
    for status in devices() {
        let labels = [
            ("path", status.device.as_str()),
            ("usage", &status.usage),
            ("attach", &status.attach),
            ("algorithm", &status.algorithm),
            ("version", &status.version),
        ];
        page.sample("", &status.name, &labels, 1);
    }
    for (metrics, needs_backing) in [(OF_DEVICE, false), (OF_BACKING, true)] {
        for (name, help, read) in metrics {
            page.family(name, help);
            for status in devices().filter(|status| status.backing.is_some() || !needs_backing) {
                read(status).inspect(|value| page.sample("", &status.name, &[], value));
            }
        }
    }
    for (name, help, read) in OF_TIER {
        page.family(name, help);
        for (status, tier) in devices().flat_map(|status| TIERS.map(|tier| (status, tier))) {
            let value = status.tiers.get(tier).map_or(0, read);
            page.sample("", &status.name, &[("tier", tier)], value);
        }
    }
    for (name, help, read) in OF_OPERATION {
        page.family(name, help);
        for (device, labels, traffic) in devices().flat_map(operations) {
            page.sample("", device, &labels, read(traffic));
        }
    }
    page.family(
        "request_duration_seconds",
        "Time inside the store, for a sample of requests.",
    );
    for (device, labels, traffic) in devices().flat_map(operations) {
        page.sample(
            "_sum",
            device,
            &labels,
            traffic.timed_nanoseconds as f64 / 1e9,
        );
        page.sample("_count", device, &labels, traffic.timed_requests);
    }
    page.text
}

type Label<'a> = (&'static str, &'a str);

fn operations(status: &Status) -> [(&str, [Label<'static>; 1], &Traffic); 3] {
    [
        ("read", &status.reads),
        ("write", &status.writes),
        ("discard", &status.discards),
    ]
    .map(|(operation, traffic)| (status.name.as_str(), [("operation", operation)], traffic))
}

/// Builds the output text. A metric's HELP and TYPE lines are held back until its first sample, because many
/// metrics have no samples.
#[derive(Default)]
struct MetricsWriter {
    text: String,
    family: String,
    heading: Option<String>,
}

impl MetricsWriter {
    fn family(&mut self, name: &str, help: &str) {
        let kind = match name {
            _ if name.ends_with("_total") => "counter",
            _ if name.ends_with("_duration_seconds") => "summary",
            _ => "gauge",
        };
        let name = format!("denseram_{name}");
        self.heading = Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        self.family = name;
    }

    fn sample(&mut self, suffix: &str, device: &str, labels: &[Label], value: impl Display) {
        let labels = [("device", device)]
            .into_iter()
            .chain(labels.iter().copied());
        let labels = Vec::from_iter(labels.map(|(key, text)| {
            let text = text
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('\n', "\\n");
            format!("{key}=\"{text}\"")
        }));
        self.text.extend(self.heading.take());
        self.text += &format!("{}{suffix}{{{}}} {value}\n", self.family, labels.join(","));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unresponsive_device_is_down_and_others_are_still_reported() {
        let device = "nbd+unix:///?socket=/a\"b\\c\nd".into();
        let status = Status {
            name: "b".into(),
            device,
            memory_bytes: 7,
            ..Status::default()
        };
        let text = render(&[
            ("a".into(), Err(anyhow::anyhow!("stuck"))),
            ("b".into(), Ok(status)),
        ]);
        assert!(text.contains("denseram_up{device=\"a\"} 0\ndenseram_up{device=\"b\"} 1\n"));
        assert!(text.contains("\ndenseram_memory_bytes{device=\"b\"} 7\n"));
        assert!(text.contains(r#"path="nbd+unix:///?socket=/a\"b\\c\nd""#));
        assert!(!text.contains("limit_bytes") && !text.contains("backing"));
    }

    #[test]
    fn every_metric_is_in_the_manual() {
        let manual = include_str!("../../../docs/reference.md");
        let status = Status {
            backing: Some("/flash".into()),
            limit_bytes: Some(1),
            write_budget_bytes: Some(1),
            free_slots: Some("probe".into()),
            ..Status::default()
        };
        let text = render(&[("a".into(), Ok(status))]);
        let families = text
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE denseram_"));
        for name in families.filter_map(|rest| rest.split(' ').next()) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
