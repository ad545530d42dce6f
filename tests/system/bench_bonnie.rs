//! `denseram bench` against Debian's bonnie++ and its converters.

mod bench_support;

use std::path::{Path, PathBuf};

use bench_support::*;

fn link(directory: &Path, name: &str) -> PathBuf {
    let link = directory.join(name);
    std::os::unix::fs::symlink(PROGRAM, &link).unwrap();
    link
}

fn as_self(flags: &str) -> String {
    format!("-u {} -r 0 {flags}", rustix::process::getuid().as_raw())
}

/// Where each word ends.
fn columns(line: &str) -> Vec<usize> {
    let ends = line.split(' ').scan(0, |end, word| {
        *end += word.len() + 1;
        Some((!word.is_empty()).then_some(*end))
    });
    ends.flatten().collect()
}

#[test]
fn table_row_and_progress_match_bonnies() {
    let Some(bonnie) = installed("bonnie++") else {
        return;
    };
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
    let (Some(to_text), Some(to_html)) = (installed("bon_csv2txt"), installed("bon_csv2html"))
    else {
        return;
    };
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

/// The calls on the large file, without addresses and descriptors, up to the seeks.
fn traced_calls(program: &Path, flags: &str) -> Option<Vec<String>> {
    let (directory, traces) = (disk_directory(), ram_directory());
    let trace = traces.path().join("trace");
    let options = "-y -s 300 -e trace=openat,read,write,fsync,fadvise64 -o";
    let mut strace = command(installed("strace")?, directory.path(), options);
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
    Some(calls.collect())
}

#[test]
fn the_same_bytes_go_through_the_same_system_calls() {
    let links = disk_directory();
    let flags = "-q -f -n 0 -s 1:4k:10";
    let alike = format!("{flags} --data bonnie --keep-cache --min-time 0");
    let theirs = installed("bonnie++").and_then(|bonnie| traced_calls(&bonnie, flags));
    let Some((mut theirs, mut ours)) =
        theirs.zip(traced_calls(&link(links.path(), "bonnie++"), &alike))
    else {
        return;
    };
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
    let Some(calls) = traced_calls(&link(links.path(), "bonnie++"), flags) else {
        return;
    };
    let count = |name| calls.iter().filter(|call| *call == name).count();
    assert_eq!([count("open direct"), count("fadvise64")], [3 + 2, 3]);
}
