//! `denseram report`: reading what people paste, and writing it safely.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::bench::{denseram, report};
use crate::support::bonnie_fixtures::fixture;

const FIXTURES: [&str; 3] = ["1.03e.txt", "1.97-fast.txt", "2.00a.txt"];

fn read(text: impl AsRef<[u8]>) -> Vec<Value> {
    report(text, "json").succeeded().runs()
}

/// A fixture's table and its row.
fn halves(name: &str) -> (String, String) {
    let text = fixture(name);
    let (table, row) = text.trim_end().rsplit_once('\n').unwrap();
    (format!("{table}\n"), format!("{row}\n"))
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

fn collapsed(text: &str) -> String {
    each_line(text, |line| {
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    })
}

/// As a terminal wraps: anywhere.
fn folded(text: &str, width: usize) -> String {
    each_line(text, |line| {
        let pieces = line.as_bytes().chunks(width).map(String::from_utf8_lossy);
        pieces.collect::<Vec<_>>().join("\n")
    })
}

/// As mail wraps: between words.
fn reflowed(text: &str, width: usize) -> String {
    each_line(text, |line| {
        let mut lines = vec![String::new()];
        for word in line.split_inclusive(' ') {
            if lines.last().unwrap().len() + word.trim_end().len() > width {
                lines.push(String::new());
            }
            *lines.last_mut().unwrap() += word;
        }
        lines
            .iter()
            .map(|it| it.trim_end())
            .collect::<Vec<_>>()
            .join("\n")
    })
}

#[test]
fn a_table_and_its_row_are_one_run_and_the_row_wins() {
    let runs = read(fixture("1.03e.txt").replacen("120450", "999999", 1));
    let [run] = &runs[..] else { panic!("{runs:?}") };
    assert_eq!(
        [&run["name"], &run["version"]],
        ["board.example.org", "1.03e"]
    );
    assert_eq!(
        run["phases"]["put_block"],
        json!({"rate": 120450.0, "cpu_percent": 38.0})
    );
    assert_eq!(
        run["phases"]["seq_stat"],
        json!({"rate": null, "rate_at_least": 32768.0})
    );

    let run = read(fixture("1.97-fast.txt")).remove(0);
    assert_eq!(run["phases"].get("putc"), None);
    assert_eq!(run["phases"]["rewrite"]["latency_max_us"], 1_204_000.0);
    assert_eq!(run["settings"]["small_files"]["directories"], 8);
    assert_eq!(read(halves("1.97-fast.txt").0)[0]["phases"], run["phases"]);
}

#[test]
fn a_table_keeps_apart_from_another_runs_row() {
    let (table, row) = halves("1.03e.txt");
    let other = row.replace(
        ",91,120450,38,5310,19,3420,97,18204,27,",
        ",1,2,3,4,5,6,7,8,9,",
    );
    assert_eq!(
        read(format!("{table}and after the upgrade:\n{other}")).len(),
        2
    );
    assert_eq!(
        read(format!("{row}which makes this table:\n{table}")).len(),
        1
    );
}

#[test]
fn false_small_file_cells_are_unknown() {
    let (table, row) = halves("2.00a.txt");
    let created = &read(&table)[0]["phases"]["seq_create"];
    assert_eq!(
        (&created["rate"], created.get("rate_at_least")),
        (&Value::Null, None)
    );
    assert!(report(&table, "text").stdout.contains("unknown"));
    let exact: f64 = row.split(',').nth(26).unwrap().parse().unwrap();
    assert_eq!(read(table + &row)[0]["phases"]["seq_create"]["rate"], exact);
}

#[test]
fn pasting_changes_nothing() {
    for name in FIXTURES {
        let (table, row) = halves(name);
        for text in [fixture(name), table, row] {
            let expected = read(&text);
            let prose =
                format!("Hi, I got 2 results, see:\n$ bonnie++ -u 0\n{text}\nThanks, 1 more\n");
            let mut pastes = vec![
                collapsed(&text),
                collapsed(&text).replace(' ', "\t"),
                each_line(&prose, |line| format!("> > {line}")),
                each_line(&text, |line| format!("\x1b[0m{line}\n")),
                format!("\u{feff}{}", text.replace('\n', "\r\n")),
                text.replace(' ', "\u{a0}"),
                format!("```\n{text}```"),
            ];
            for width in 22..130 {
                pastes.push(folded(&text, width));
                pastes.push(each_line(&reflowed(&text, width), |line| {
                    format!("> {line}")
                }));
                pastes.push(folded(&collapsed(&text), width));
            }
            for paste in pastes {
                let outcome = report(&paste, "json");
                assert_eq!(outcome.stderr, "", "{paste}");
                assert_eq!(outcome.runs(), expected, "{paste}");
            }
            let marked = format!("\u{feff}{text}");
            for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
                let utf16: Vec<u8> = marked.encode_utf16().flat_map(to_bytes).collect();
                assert_eq!(read(utf16), expected);
            }
            let unmarked: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert!(report(unmarked, "json").stderr.contains("no result"));

            let typeset = text.replace(' ', "\u{a0}").replace("us", "µs");
            let windows_1252: Vec<u8> = typeset.chars().map(|c| c as u8).collect();
            assert_eq!(read(&typeset), expected, "{typeset}");
            assert_eq!(read(windows_1252), expected, "{typeset}");
        }
    }
}

#[test]
fn a_spreadsheet_changes_nothing() {
    for name in FIXTURES {
        let row = halves(name).1;
        let row = row.trim_end();
        let quoted = format!("\"{}\"", row.replace(',', "\",\""));
        for saved in [
            format!("Results,,,\n\nformat_version,name,putc\n{row},,,,\n,,,,\n"),
            format!(
                "sep=;\n{}",
                row.replace(',', ";")
                    .replace("1.9", "1,9")
                    .replace(".4;", ",4;")
            ),
            row.replace(',', "\t"),
            row.replace("+++++,+++", "#NAME?,Err:510"),
            row.replace("+++++,+++", "'+++++,=+++"),
            quoted
                .replace("120450", "120,450")
                .replace("84211", "84.211,00"),
            format!("\"{row}\""),
            format!(",{row}"),
            format!("{row},after the upgrade"),
            format!("Disks{0}\nMarch 2020{0}\n{0}\n{row}", ",".repeat(26)),
        ] {
            assert_eq!(read(&saved), read(row), "{saved}");
        }
        let grouped = (row.replace("120450", "120\u{a0}450")).replace("84211", "84\u{a0}211");
        let windows_1252: Vec<u8> = grouped.chars().map(|c| c as u8).collect();
        assert_eq!(read(windows_1252), read(row), "{grouped}");
    }
    let without_files = "box,1G,,,900,1,800,2,,,700,3,60.5,4";
    assert_eq!(
        read(without_files),
        read(format!("{without_files},,,,,,,,,,,,,"))
    );
}

#[test]
fn rows_without_a_large_file_are_read_though_1_96_drops_a_field() {
    let files = "16,,,,,1,2,3,4,5,6,7,8,9,10,11,12,,,,,,,1us,2us,3us,4us,5us,6us";
    for commas in [14, 15] {
        let run = read(format!("1.96,1.96,box,1,99{}{files}", ",".repeat(commas))).remove(0);
        assert_eq!(
            run["phases"]["ran_del"],
            json!({"rate": 11.0, "cpu_percent": 12.0, "latency_max_us": 6.0})
        );
    }
    let run = read(format!(
        "box{}16/4,1,2,3,4,5,6,7,8,9,10,11,12",
        ",".repeat(14)
    ))
    .remove(0);
    assert_eq!(run["phases"]["ran_del"]["rate"], 11.0);
}

#[test]
fn what_cannot_be_read_is_named_with_its_line() {
    let (table, row) = halves("1.03e.txt");
    for (text, message) in [
        (String::new(), "line 1: no result, the input is empty"),
        ("\n\nDear all,\nit is slow.".into(), "line 3: no result"),
        (
            format!("x\n{}", &row[..70]),
            "line 2: this CSV row has 13 fields",
        ),
        (
            row.replace("5310", "53l0"),
            "line 1: this CSV row has [\"53l0\", \"19\"] from field 7",
        ),
        (
            row.replace(",71.4", ",71,4"),
            "line 1: this CSV row has 28 fields",
        ),
        (
            table.replace(" 18204  27  71.4   3", ""),
            "line 4: this table row has missing",
        ),
        (
            collapsed(&table).replace(" 5310 19", ""),
            "line 4: this table row has missing",
        ),
        (
            "\n{\"runs\": [\n{\"name\": 5}]}".into(),
            "line 3: not denseram's results",
        ),
        ("{\"runs\": [".into(), "line 1: damaged JSON"),
        (
            r#"{"format_version": 2, "runs": []}"#.into(),
            "format version 2",
        ),
    ] {
        report(text, "text").failed(1, message);
    }
    let partly = report(format!("{row}{}\n{row}", &row[..70]), "json").failed(1, "line 2");
    assert_eq!(partly.runs().len(), 2);
    denseram(Path::new("/"), "report /dev/zero").failed(1, "limit of 64 MiB");
    report(row.repeat(10_001), "text").failed(1, "at most 10000 runs");
}

#[test]
fn stored_results_stay_readable_and_lose_nothing() {
    let stored = fixture("results-v1.json");
    let expected: Value = serde_json::from_str(&stored).unwrap();
    assert_eq!(report(&stored, "json").succeeded().json(), expected);
    assert_eq!(
        read(format!(
            "{stored}$ cat old\n{}{stored}",
            fixture("1.03e.txt")
        ))
        .len(),
        3
    );
}

fn pasted(name: &str) -> String {
    fixture(&format!("pasted/{name}"))
}

#[test]
fn posted_shapes_give_their_one_run() {
    for (file, name, written, phases) in [
        ("qp-a.txt", "boxa", 31000.0, 10),
        ("twice-a.txt", "node7", 61000.0, 6),
        ("latency-a.txt", "boxe", 210000.0, 6),
        ("echo-a.txt", "boxc", 61000.0, 12),
        ("backslash.txt", "boxc", 61000.0, 12),
        ("prefix-a.txt", "boxd", 61000.0, 12),
        ("own.csv", "disk", 9775.0, 1),
    ] {
        let runs = read(pasted(file));
        let [run] = &runs[..] else {
            panic!("{file}: {runs:?}")
        };
        assert_eq!(run["name"], name, "{file}");
        assert_eq!(run["phases"]["put_block"]["rate"], written, "{file}");
        assert_eq!(run["phases"].as_object().unwrap().len(), phases, "{file}");
    }
    for run in read(pasted("own-103.csv")) {
        assert_eq!((&run["program"], &run["data"]), (&json!(""), &Value::Null));
    }
}

fn rates<const N: usize>(run: &Value, phases: [&str; N]) -> [f64; N] {
    phases.map(|phase| run["phases"][phase]["rate"].as_f64().unwrap())
}

#[test]
fn numbers_with_exponents_are_read() {
    let row = pasted("exponent-a.csv");
    let german = row.replace(',', ";").replace('.', ",");
    let all_cells = row
        .replace("1.97", "1.97E+00")
        .replace("370.5", "3.705e+02")
        .replace(",16,", ",1.60E+01,");
    for saved in [folded(&row, 50), row, german, all_cells] {
        let run = read(&saved).remove(0);
        assert_eq!([&run["name"], &run["version"]], ["shelf", "1.97"]);
        let found = rates(&run, ["put_block", "get_block", "seeks"]);
        assert_eq!(found, [152000.0, 127000.0, 370.5], "{saved}");
    }
    let own = pasted("own.csv")
        .replace(',', ";")
        .replace("9775", "9,775E+03");
    assert_eq!(rates(&read(own)[0], ["put_block"]), [9775.0]);
    report(pasted("exponent-a.csv").replace("56000", "56e00"), "text").failed(1, "56e00");
}

#[test]
fn a_table_that_was_refilled_as_a_paragraph_is_read() {
    let runs = read(pasted("refilled-a.txt"));
    let [run] = &runs[..] else { panic!("{runs:?}") };
    assert_eq!(run["name"], "shelf");
    assert_eq!(run["settings"]["large_file"]["size_bytes"], 16u64 << 30);
    let found = rates(
        run,
        ["put_block", "rewrite", "get_block", "seeks", "ran_del"],
    );
    assert_eq!(found, [204511.0, 88120.0, 251870.0, 433.2, 21005.0]);

    for name in FIXTURES {
        let table = halves(name).0;
        for text in [fixture(name), table.repeat(2), table] {
            let (expected, paragraph) =
                (read(&text), format!("I got: {}", text.replace('\n', " ")));
            for width in (40..130).step_by(3).chain([2000]) {
                for paste in [
                    reflowed(&paragraph, width),
                    reflowed(&collapsed(&paragraph), width),
                ] {
                    let outcome = report(&paste, "json");
                    assert_eq!(outcome.stderr, "", "{paste}");
                    assert_eq!(outcome.runs(), expected, "{paste}");
                }
            }
        }
    }
    let spaced_name = halves("1.97-fast.txt").0.replace("nas", "my 2 nas");
    assert_eq!(read(spaced_name.replace('\n', " ")), read(spaced_name));
    // Cut off at the damaged cell, this row would pass for one without the per-character phases.
    report(pasted("refilled-a.txt").replace("251870", "25l870"), "text")
        .failed(1, "this table row");
}

#[test]
fn latencies_are_all_kept_or_their_loss_is_reported() {
    let table = pasted("latency-a.txt");
    let phases = &read(&table)[0]["phases"];
    let slowest = ["putc", "put_block", "rewrite", "getc", "get_block", "seeks"]
        .map(|phase| phases[phase]["latency_max_us"].as_f64().unwrap() / 1000.0);
    assert_eq!(slowest, [12.0, 170.0, 120.0, 15.0, 90.0, 70.0]);
    let short = report(table.replace("90ms", ""), "json").failed(1, "line 5: these latencies");
    assert_eq!(short.runs().len(), 1);
}

#[test]
fn a_shell_or_a_mailer_changes_nothing() {
    for name in FIXTURES {
        let (table, row) = halves(name);
        let row = row.trim_end();
        for line in [
            format!("me@box:~$ {row}"),
            format!("[root@box tmp]# echo \"{row}\" | bon_csv2html > a.html"),
            format!("$ printf '%s\\n' '{row}' >>results.csv"),
            format!("bon_csv2txt <<< \"{row}\""),
            format!("> # {row} \\"),
            format!("[code]{row}[/code]"),
        ] {
            assert_eq!(read(&line), read(row), "{line}");
        }
        for text in [fixture(name), table.replace(' ', "\u{a0}"), row.into()] {
            let letter = format!("Grüße, x=1\n\n{text}").replace('\n', "\r\n");
            let mail = quoted_printable::encode_to_str(letter);
            assert_eq!(read(&mail), read(text), "{mail}");
        }
    }
    let padded = each_line(&pasted("qp-a.txt"), |line| format!("{line}  "));
    assert_eq!(read(padded), read(pasted("qp-a.txt")));
    // Only mail is decoded.
    let row = halves("1.03e.txt").1.replace(".example.org", "=64");
    assert_eq!(read(row)[0]["name"], "board=64");
}

#[test]
fn our_own_csv_reads_back() {
    let all = FIXTURES.map(fixture).concat() + &fixture("results-v1.json");
    let sheet = report(all.replace("board.", "=board."), "csv")
        .succeeded()
        .stdout;
    assert_eq!(sheet.lines().count(), 5);
    let reversed = |line: &str| Vec::from_iter(line.rsplit(',')).join(",");
    for saved in [
        &sheet,
        &sheet.replace(',', "\t"),
        &format!("Disks\n\n{}", sheet.replace('\n', "\nand then, later:\n")),
        &sheet.replacen("put_block,", "Put Block,", 1),
        &each_line(&sheet, reversed),
    ] {
        assert_eq!(report(saved, "csv").succeeded().stdout, sheet);
    }
    let own = pasted("own.csv");
    let total = own
        .lines()
        .last()
        .unwrap()
        .replace("disk,,,mixed", "Total,,,");
    for saved in [each_line(&own, reversed), format!("{own}{total}")] {
        assert_eq!(read(saved), read(&own));
    }
    assert_eq!(read(own.replace("disk", "\"a\nb\""))[0]["name"], "a b");
    let continental = own.replace(',', ";");
    let halved = read(continental.replace("9775", "4887,5"));
    assert_eq!(halved[0]["phases"]["put_block"]["rate"], 4887.5);
    report(continental.replace("9775", "9.775"), "csv").failed(1, "thousands separators");
    report(own.replace("9775", "fast"), "csv").failed(
        1,
        "line 2: this row of denseram's CSV has \"fast\" under put_block",
    );
    report(&own[..own.len() - 20], "csv").failed(1, "where its header has 129");
}

#[test]
fn text_has_ratios_to_the_first_run() {
    let row = halves("1.03e.txt").1;
    let faster = row
        .replace("board.example.org", "fast")
        .replace("120450", "481800");
    let text = report(row + &faster.replace("702,9", "+++++,+++"), "text").stdout;
    let ratios: Vec<Vec<&str>> = (text.lines().filter(|line| line.starts_with("  ratio")))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!((ratios[0][1], ratios[1][2]), ("4x", ">46.7x"), "{text}");
    assert!(text.contains("† A processor test"));
}

#[test]
fn names_stay_text() {
    let name = "=1+1,\"<script>alert(1)</script>\x1b[2J";
    let results = json!({"runs": [{"name": name, "phases": {"seeks": {"rate": 5.5}}}]}).to_string();
    let page = report(&results, "html").succeeded().stdout;
    assert!(page.contains("alert(1)") && !page.contains("<script") && !page.contains("http"));
    assert!(!report(&results, "text").succeeded().stdout.contains('\x1b'));

    let sheet = report(&results, "csv").succeeded().stdout;
    let mut reader = csv::Reader::from_reader(sheet.as_bytes());
    let record: std::collections::HashMap<String, String> =
        reader.deserialize().next().unwrap().unwrap();
    assert!(record["name"].starts_with("'=1+1,\"<script>"));
    assert_eq!(record["seeks"], "5.5");
}

#[test]
#[ignore = "other people's posts are not ours to ship; tools/test runs this if BONNIE_SAMPLES names their folder"]
fn posted_results_read_as_expected() {
    let samples = std::env::var_os("BONNIE_SAMPLES").expect("BONNIE_SAMPLES is not set");
    let samples = Path::new(&samples);
    let expectations = std::fs::read_to_string(samples.join("expected.tsv")).unwrap();
    for line in expectations.lines().skip(1) {
        let expected: Vec<&str> = line.split('\t').collect();
        let runs = read(std::fs::read(samples.join(expected[0])).unwrap());
        let rate = |phase| match runs[0]["phases"].get(phase) {
            None => String::new(),
            Some(phase) if phase["rate_at_least"].is_number() => "+++++".into(),
            Some(phase) => phase["rate"].as_f64().unwrap().to_string(),
        };
        let version = runs[0]["version"].as_str().unwrap_or("").into();
        let found = [
            runs.len().to_string(),
            version,
            rate("put_block"),
            rate("get_block"),
            rate("seeks"),
        ];
        assert_eq!(found, expected[1..], "{}", expected[0]);
    }
}
