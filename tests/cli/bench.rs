//! `denseram bench`, on real file systems.

use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::support::bench::*;
use crate::support::bonnie_fixtures::fixture;
use crate::support::program::PROGRAM;
use crate::support::stepped::Stepped;

impl Stepped {
    fn interrupt(mut self) -> Outcome {
        let _still_waiting = self.child.stdin.take();
        rustix::process::kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
        self.finish()
    }
}

fn measure(directory: &Path, flags: &str) -> Value {
    let arguments = format!("bench --min-time 0 --format json {flags}");
    let run = denseram(directory, &arguments).succeeded().runs().remove(0);
    assert_empty(directory);
    run
}

/// The KiB or operations that a phase did in each pass.
fn work(phase: &Value) -> f64 {
    let number = |key| phase[key].as_f64().unwrap();
    (number("rate") * number("seconds") / number("passes")).round()
}

#[test]
fn all_twelve_phases_are_timed_however_short() {
    let directory = ram_directory();
    let run = measure(directory.path(), "-s 2 -n 1 -f1 --min-time 0.05");
    let phases = run["phases"].as_object().unwrap();
    assert_eq!(phases.len(), 12);
    for (name, phase) in phases {
        let expected = match name.as_str() {
            "put_block" | "rewrite" | "get_block" => 2048.0,
            "seeks" => 8192.0,
            _ => 1024.0,
        };
        assert_eq!(work(phase), expected, "{name}");
        let latencies = ["p50", "p99", "max"].map(|it| phase[format!("latency_{it}_us")].as_f64());
        assert!(latencies[0] > Some(0.0) && latencies.is_sorted(), "{name}");
    }
    assert!(phases["get_block"]["seconds"].as_f64() >= Some(0.05));
    assert_eq!(run["data"], "mixed");
    assert_eq!(run["machine"]["file_system"], "tmpfs");
}

#[test]
fn results_from_the_cache_are_flagged() {
    let (disk, ram) = (disk_directory(), ram_directory());
    let cached = |directory: &Path, flags: &str| {
        let run = measure(directory, &format!("-f -n 0 -r 0 {flags}"));
        ["put_block", "get_block", "seeks"].map(|phase| run["phases"][phase]["cached"] == true)
    };
    assert_eq!(cached(disk.path(), "-s 8::100"), [false; 3]);
    assert_eq!(
        cached(disk.path(), "-s 8::100 --keep-cache"),
        [false, true, true]
    );
    assert_eq!(
        cached(disk.path(), "-s 8::100 --like 1.03e"),
        [true, false, false]
    );
    // 8192 seeks among 128 blocks.
    assert_eq!(cached(disk.path(), "-s 1"), [false, false, true]);
    assert_eq!(cached(ram.path(), "-s 8::100"), [true; 3]);
}

#[test]
fn concurrent_workers_each_have_their_own_files() {
    let directory = ram_directory();
    let stepped = Stepped::until_phase(directory.path(), "-c 3 -s 1 -n 0 -f", 2);
    let files = directory.path().read_dir().unwrap();
    let mut contents: Vec<_> = files
        .map(|it| std::fs::read(it.unwrap().path()).unwrap())
        .collect();
    contents.dedup();
    assert_eq!(
        contents.iter().map(Vec::len).collect::<Vec<_>>(),
        [1 << 20; 3]
    );
    stepped.finish().succeeded();

    let run = measure(directory.path(), "-c 3 -s 1 -n 1 -f");
    assert_eq!(work(&run["phases"]["rewrite"]), 3072.0);
    assert_eq!(work(&run["phases"]["ran_del"]), 3072.0);
}

#[test]
fn small_files_take_every_shape() {
    let directory = ram_directory();
    for shape in [
        "1:20k:3k:7:1k",
        "1:-1:0:3",
        "1:-2",
        "1:-2:0:3",
        "1:0:0:2000",
    ] {
        for method in ["2.00a -b", "1.03e"] {
            let run = measure(
                directory.path(),
                &format!("-s 0 -n {shape} --like {method}"),
            );
            assert_eq!(work(&run["phases"]["seq_stat"]), 1024.0, "{shape}");
        }
    }
    let stepped = Stepped::until_phase(directory.path(), "-s 0 -n 1:300:200:2", 7);
    let files = stepped.scratch.join("00001").read_dir().unwrap();
    let sizes: Vec<_> = files
        .map(|it| it.unwrap().metadata().unwrap().len())
        .collect();
    assert_eq!(sizes.len(), 511);
    assert!(sizes.iter().all(|size| (200..=300).contains(size)));
    stepped.finish().succeeded();
}

#[test]
fn the_file_given_as_data_is_written() {
    let (directory, source) = (ram_directory(), tempfile::NamedTempFile::new().unwrap());
    let bytes: Vec<u8> = (0..1 << 20).map(|_| fastrand::u8(..4)).collect();
    std::fs::write(&source, &bytes).unwrap();
    let flags = format!("-s 1 -n 0 -f --data {}", source.path().display());
    let stepped = Stepped::until_phase(directory.path(), &flags, 2);
    assert!(std::fs::read(&stepped.scratch).unwrap() == bytes);
    assert_eq!(stepped.finish().succeeded().row()[1], "2.00a+file");
}

#[test]
fn a_changed_byte_is_caught_and_earlier_phases_are_reported() {
    let directory = ram_directory();
    for (data, phase) in [("mixed", 2), ("random", 4), ("bonnie", 4), ("mixed", 5)] {
        let flags = format!("-s 1 -n 1 -f --data {data}");
        let stepped = Stepped::until_phase(directory.path(), &flags, phase);
        let file = std::fs::File::options().write(true).open(&stepped.scratch);
        file.unwrap().write_all_at(b"\xf0\xf1", 20_000).unwrap();
        let outcome = stepped
            .finish()
            .failed(1, "corruption: the block at byte 16384");
        let row = outcome.row();
        assert_eq!((row.len(), row[11].is_empty(), row[19]), (50, false, ""));
        assert_empty(directory.path());
        let read_back = report(
            outcome.stdout.replace("1.98,", "").replace(',', " "),
            "json",
        );
        assert!(read_back.runs()[0]["phases"]["put_block"]["rate"].is_number());
    }
}

#[test]
fn an_interrupted_run_cleans_up_and_reports() {
    let directory = ram_directory();
    let stepped = Stepped::until_phase(directory.path(), "-s 1 -n 1 -f --format json", 7);
    let run = stepped
        .interrupt()
        .failed(1, "interrupted")
        .runs()
        .remove(0);
    assert_eq!(run["phases"].as_object().unwrap().len(), 5);
    assert_eq!(run["incomplete"], "interrupted");
    assert_empty(directory.path());

    let links = disk_directory();
    let link = links.path().join("bonnie++");
    std::os::unix::fs::symlink(PROGRAM, &link).unwrap();
    let user = rustix::process::getuid().as_raw();
    let mut stepped = Stepped::start(&link, directory.path(), &format!("-u {user} -r0 -s1 -f"));
    stepped.advance_to(2);
    stepped.interrupt().failed(5, "interrupted");
    assert_empty(directory.path());
}

#[test]
fn someone_elses_file_of_the_same_name_is_kept() {
    let directory = ram_directory();
    let stepped = Stepped::until_phase(directory.path(), "-s 1 -n 0 -f", 1);
    let theirs = stepped.scratch.clone();
    std::fs::write(&theirs, "precious").unwrap();
    stepped.finish().failed(1, "File exists");
    assert_eq!(std::fs::read_to_string(theirs).unwrap(), "precious");
}

#[test]
fn a_k_after_the_size_is_ignored_as_in_bonnie() {
    let directory = ram_directory();
    let arguments = "bench --min-time 0 --format json -f -n 0 -s 2k:4k:100";
    let outcome = denseram(directory.path(), arguments).succeeded();
    let file = &outcome.runs()[0]["settings"]["large_file"];
    assert_eq!([&file["size_bytes"], &file["chunk_bytes"]], [2 << 20, 4096]);
    assert!(outcome.stderr.contains("so the file has 2 MiB"));
}

#[test]
fn bad_requests_are_refused_before_any_work() {
    let directory = ram_directory();
    for (flags, status, message) in [
        ("-s 0 -n 0", 2, "nothing to measure"),
        ("-s 1:3000", 2, "power of two"),
        ("-s lots", 2, "whole number"),
        ("-n 1:10:20", 2, "cannot pass MAX"),
        ("-c 201", 2, "1..=200"),
        ("-p 2 -ys", 2, "cannot be used with"),
        ("-s 1 -u 0:0 -g 0", 2, "both name a group"),
        ("-s 1 -u no-such-user", 1, "no user"),
        ("-s 1 -d missing", 1, "cannot use the directory missing"),
        ("-s 1 --data mixd", 1, "mixed, random, bonnie or a file"),
        ("-s 1 --data /dev/null", 1, "is empty"),
        (
            "-s 63 -r 32",
            1,
            "File size should be double RAM for good results, RAM is 32M.",
        ),
        ("-s 900t", 1, "not enough free space"),
        ("-s 0 -n 1024m -c 200", 1, "over half of RAM"),
    ] {
        let outcome = denseram(directory.path(), &format!("bench {flags}"));
        assert_eq!(outcome.failed(status, message).stdout, "", "{flags}");
        assert_empty(directory.path());
    }
}

#[test]
fn links_keep_bonnies_exit_statuses() {
    let links = disk_directory();
    let [bonnie, to_html] = ["bonnie++", "bon_csv2html"].map(|name| link(links.path(), name));
    let call =
        |program: &Path, arguments: &str| run(command(program, links.path(), arguments), "junk");
    call(&bonnie, "-w").failed(1, "Version: ");
    call(&bonnie, "-s 0 -n 0").failed(1, "nothing to measure");
    call(&bonnie, "-s 1").failed(1, "double RAM");
    assert_eq!(call(&bonnie, &as_self("-s 1 -x 0")).succeeded().stdout, "");
    call(&to_html, "missing.csv").failed(1, "cannot read");
    assert!(
        call(&to_html, "")
            .failed(0, "no result")
            .stdout
            .contains("</html>")
    );
}

#[test]
fn repeated_runs_have_a_true_header_in_both_layouts() {
    let directory = ram_directory();
    for (version, fields) in [("2.00a", 50), ("1.03e", 27)] {
        let flags = format!("bench -x 2 -fb -s 1:4k -n 1:9:1:2 --min-time 0 --like {version}");
        let output = denseram(directory.path(), &flags).succeeded().stdout;
        let counts: Vec<_> = output.lines().map(|line| line.split(',').count()).collect();
        assert_eq!(counts, [fields; 3]);
        assert_eq!(report(output, "json").succeeded().runs().len(), 2);
    }
    let old = denseram(
        directory.path(),
        "bench -s 1 -n 1 --min-time 0 --like 1.03e",
    )
    .succeeded();
    let (example, ours) = (fixture("1.03e.txt"), old.stdout.replace("+mixed", "      "));
    let headings =
        |text: &str| [0, 1, 2, 4, 5, 6].map(|it| text.lines().nth(it).unwrap().to_owned());
    assert_eq!(headings(&ours), headings(&example));
    assert!(old.stderr.contains("Writing with putc()...done\n"));
}

#[test]
fn compare_refuses_a_mistyped_directory_at_once() {
    denseram(Path::new("/"), "compare /no/such/place").failed(1, "/no/such/place");
}
