//! `denseram bench` against Debian's bonnie++ and its converters.

use std::path::Path;

use crate::support::bench::*;
use crate::support::installed::require_program;

/// The column at which each word of the line ends.
fn columns(line: &str) -> Vec<usize> {
    let ends = line.split(' ').scan(0, |end, word| {
        *end += word.len() + 1;
        Some((!word.is_empty()).then_some(*end))
    });
    ends.flatten().collect()
}

#[test]
fn table_row_and_progress_match_bonnies() {
    let bonnie = require_program("bonnie++");
    let (directory, links) = (ram_directory(), disk_directory());
    let flags = as_self("-s 2:4k:100:2 -n 1:100:10:3 -m box -z 7 -f1");
    let theirs = run(command(bonnie, directory.path(), &flags), "").succeeded();
    let flags = flags + " --min-time 0";
    let ours = run(
        command(link(links.path(), "bonnie++"), directory.path(), &flags),
        "",
    );
    let ours = ours.succeeded();

    let progress = ours
        .stderr
        .lines()
        .filter(|line| !line.starts_with("Note:"));
    assert!(progress.eq(theirs.stderr.lines()), "{}", ours.stderr);
    let our_table = ours.stdout.replace("+mixed", "      ");
    let [our_lines, their_lines] =
        [&our_table, &theirs.stdout].map(|it| it.lines().collect::<Vec<_>>());
    assert_eq!(our_lines.len(), their_lines.len());
    for heading in [0, 1, 2, 5, 6, 7] {
        assert_eq!(our_lines[heading], their_lines[heading]);
    }
    for latencies in [4, 9] {
        assert_eq!(
            columns(our_lines[latencies]),
            columns(their_lines[latencies])
        );
    }
    assert_eq!(our_lines[8][..20], their_lines[8][..20]);
    assert!(!ours.stdout.contains("+++"));

    let (our_row, their_row) = (ours.row(), theirs.row());
    assert_eq!(our_row.len(), 50);
    for setting in [0, 2, 3, 4, 5, 7, 8, 21, 22, 23] {
        assert_eq!(our_row[setting], their_row[setting]);
    }
    assert_eq!(
        [our_row[1], our_row[6], our_row[24]],
        ["2.00a+mixed", "4k", "3"]
    );
}

#[test]
fn bonnies_converters_accept_the_row_and_ours_agrees_with_theirs() {
    let [to_text, to_html] = ["bon_csv2txt", "bon_csv2html"].map(require_program);
    let (directory, links) = (ram_directory(), disk_directory());
    let flags = "bench -q -s 1 -n 1 -f -m a,b --min-time 0";
    let ours = denseram(directory.path(), flags).succeeded();
    assert_eq!(ours.stdout.lines().count(), 1);
    assert!(ours.stderr.contains("Sequential Output") && !ours.stderr.contains("done"));
    for converter in [&to_text, &to_html] {
        let converted = run(command(converter, links.path(), ""), &ours.stdout).succeeded();
        assert_eq!(converted.stderr, "");
        assert!(converted.stdout.contains("a_b") && converted.stdout.contains(ours.row()[26]));
    }

    let row = "1.98,2.00a,box,1,5,63G,,8192,5,377,50,12345,1,102400,2,635,60,2000000,3,12.5,4,\
               16,,,,,1,2,3,4,+++++,+++,7,8,9,10,859,5,1us,200ms,3us,4us,5us,6us,7us,8us,9us,1us,2us,3us\n";
    let rows = row.repeat(2);
    let [theirs, ours] = [to_text, link(links.path(), "bon_csv2txt")].map(|converter| {
        run(command(converter, links.path(), ""), &rows)
            .succeeded()
            .stdout
    });
    assert_eq!(ours, theirs);
    let [from_table, from_rows] =
        [theirs, rows].map(|text| report(text, "json").succeeded().runs());
    assert_eq!(from_table.len(), 2);
    assert_eq!(
        from_table[1]["phases"]["ran_del"],
        from_rows[1]["phases"]["ran_del"]
    );
}

/// The system calls on the large file until the seek phase, without addresses and descriptor numbers.
fn traced_calls(program: &Path, flags: &str) -> Vec<String> {
    let (directory, traces) = (disk_directory(), ram_directory());
    let trace = traces.path().join("trace");
    let options = "-y -s 300 -e trace=openat,read,write,fsync,fadvise64 -o";
    let mut strace = command(require_program("strace"), directory.path(), options);
    strace
        .arg(&trace)
        .arg(program)
        .args(as_self(flags).split(' '));
    run(strace, "").succeeded();
    let trace = std::fs::read_to_string(trace).unwrap();
    let calls = trace
        .lines()
        .filter(|line| line.contains("/Bonnie."))
        .map(|line| {
            let (name, rest) = line.split_once('(').unwrap();
            match name {
                "openat" if rest.contains("O_DIRECT") => "open direct".into(),
                "read" | "write" => format!("{name}{}", rest.split_once('>').unwrap().1),
                _ => name.to_owned(),
            }
        });
    calls.collect()
}

#[test]
fn the_same_bytes_go_through_the_same_system_calls() {
    let links = disk_directory();
    let flags = "-q -f -n 0 -s 1:4k:10";
    let alike = format!("{flags} --data bonnie --keep-cache --min-time 0");
    let mut theirs = traced_calls(&require_program("bonnie++"), flags);
    let mut ours = traced_calls(&link(links.path(), "bonnie++"), &alike);
    ours.retain(|call| call != "openat");
    theirs.retain(|call| call != "openat");
    // bonnie++ also flushes the empty file of the skipped phase, and an idle handle while seeking.
    assert_eq!(ours.len(), 4 * 256 + 3);
    assert!(ours == theirs[1..theirs.len() - 1]);
}

#[test]
fn direct_io_covers_every_block_phase_and_the_cache_is_evicted_between_them() {
    let links = disk_directory();
    let flags = "-q -f -n 0 -s 1:4k:10:2 -D --min-time 0";
    let calls = traced_calls(&link(links.path(), "bonnie++"), flags);
    let count = |name| calls.iter().filter(|call| *call == name).count();
    assert_eq!([count("open direct"), count("fadvise64")], [3 + 2, 3]);
}
