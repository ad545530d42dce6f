//! Imports udev rules that set up zram devices, and the fstab lines that use those devices.

use std::collections::BTreeMap;
use std::path::{self, Path};

use denseram_linux::fstab::FstabLine;

use super::draft::Draft;
use super::ini;
use super::notes::ImportNotes;
use super::tool::UDEV_RULES;
use super::values::{
    self, kernel_size, set_algorithm, set_backing, set_limit, set_options, set_parameters,
};
use crate::section::{MAX_DEVICES, Section, Setting};
use crate::text::{FileLocation, Text};

/// The sysfs attributes that are imported. Only zram has attributes with these names.
const ATTRIBUTES: [&str; 6] = [
    "disksize",
    "comp_algorithm",
    "recomp_algorithm",
    "algorithm_params",
    "mem_limit",
    "backing_dev",
];

/// One part of a rule: its `KEY`, its operator and its `"value"`.
type Pair<'a> = (&'a str, &'a str, &'a str);

/// The values that the rules assign to one device, by attribute name. All commands are joined under `RUN`.
type Assigned = BTreeMap<String, Setting>;

/// True if `line` is a udev rule that sets `disksize`, an attribute that only zram has.
pub fn is_own_syntax(line: &str) -> bool {
    sets(line, "disksize")
}

/// True if `rule` names zram or sets one of its attributes. After a `GOTO`, a rule need not name the device.
fn is_for_zram(rule: &str) -> bool {
    rule.contains("zram") || ATTRIBUTES.iter().any(|attribute| sets(rule, attribute))
}

fn sets(rule: &str, attribute: &str) -> bool {
    let (squeezed, key) = (rule.replace(' ', ""), format!("ATTR{{{attribute}}}"));
    let mut rests = squeezed.split(&key).skip(1);
    rests.any(|rest| rest.starts_with(":=") || rest.starts_with('=') && !rest.starts_with("=="))
}

fn pairs(mut rule: &str) -> Option<Vec<Pair<'_>>> {
    let mut pairs = Vec::new();
    loop {
        rule = rule.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
        if rule.is_empty() || rule.starts_with('#') {
            return Some(pairs);
        }
        let (head, rest) = rule.split_once('"')?;
        let mut ends = rest.match_indices('"').map(|(end, _)| end);
        let end = ends.find(|&end| !rest[..end].ends_with('\\'))?;
        let head = head.trim_end();
        let key = head.trim_end_matches(['=', '!', '+', '-', ':']);
        pairs.push((key.trim_end(), &head[key.len()..], &rest[..end]));
        rule = &rest[end + 1..];
    }
}

/// The device numbers that a `KERNEL` pattern matches. `None` if it matches every zram device.
fn numbers(pattern: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for name in pattern
        .split('|')
        .filter_map(|name| name.strip_prefix("zram"))
    {
        match name.as_bytes() {
            b"[0-9]" => return None,
            [b'[', first @ b'0'..=b'9', b'-', last @ b'0'..=b'9', b']'] => {
                numbers.extend(u32::from(first - b'0')..=u32::from(last - b'0'));
            }
            [b'[', digits @ .., b']'] if digits.iter().all(u8::is_ascii_digit) => {
                numbers.extend(digits.iter().map(|digit| u32::from(digit - b'0')));
            }
            _ => numbers.push(name.parse().ok()?),
        }
    }
    Some(numbers)
}

/// Imports a rules file. Returns true if the file also has rules for devices other than zram.
pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<bool> {
    let (mut devices, mut has_others) = (BTreeMap::<u32, Assigned>::new(), false);
    // A rule without a device number applies to every device that other rules name, or to zram0 if they name
    // none.
    let mut rules = Vec::new();
    for (place, rule) in ini::joined_statements(text) {
        if !is_for_zram(&rule) {
            has_others = true;
            continue;
        }
        let pairs = pairs(&rule).ok_or_else(|| {
            place.error("this is not a rule like KERNEL==\"zram0\", ATTR{disksize}=\"4G\"")
        })?;
        let kernel = pairs
            .iter()
            .find(|pair| (pair.0, pair.1) == ("KERNEL", "=="));
        let numbers = kernel.and_then(|pair| numbers(pair.2));
        if numbers.is_none() && is_own_syntax(&rule) {
            let note =
                "this rule sizes every zram device; if the module makes several, add up the size";
            draft.notes.add(&place, note);
        }
        devices.extend(
            numbers
                .iter()
                .flatten()
                .map(|&number| (number, Assigned::new())),
        );
        let assignments = pairs.iter().filter(|pair| !matches!(pair.1, "==" | "!="));
        let assignments = assignments.map(|pair| (pair.0.to_owned(), pair.2.to_owned()));
        rules.push((place.clone(), numbers, Vec::from_iter(assignments)));
        if rules.len().max(devices.len()) > MAX_DEVICES {
            let most = MAX_DEVICES;
            return Err(place.error(format!("there may be at most {most} rules and devices")));
        }
    }
    if devices.is_empty() {
        devices.insert(0, Assigned::new());
    }
    let fstab = fstab_beside(&text.path);
    for (number, mut assigned) in devices {
        let applies =
            |numbers: &Option<Vec<u32>>| numbers.as_ref().is_none_or(|it| it.contains(&number));
        for (place, _, assignments) in rules.iter().filter(|rule| applies(&rule.1)) {
            assignments
                .iter()
                .for_each(|(key, value)| assign(&mut assigned, key, value, place));
        }
        if let Some(section) = convert(number, assigned, fstab.as_ref(), &mut draft.notes)? {
            draft.add(section)?;
        }
    }
    Ok(has_others)
}

fn assign(assigned: &mut Assigned, key: &str, value: &str, place: &FileLocation) {
    let attribute = key
        .strip_prefix("ATTR{")
        .and_then(|it| it.strip_suffix('}'));
    let (name, text) = match attribute {
        Some(name) => (name, value.into()),
        None if key.starts_with("RUN") => {
            let earlier = assigned
                .remove("RUN")
                .map_or_else(String::new, |it| it.text);
            ("RUN", earlier + " " + value)
        }
        None if key.starts_with("SYSCTL") => (key, value.into()),
        None => return,
    };
    let place = place.clone();
    assigned.insert(name.into(), Setting { text, place });
}

/// Reads the fstab of the system that holds the file `rules`. `None` if that file is not in
/// `etc/udev/rules.d`, or if the fstab cannot be read.
fn fstab_beside(rules: &Path) -> Option<Text> {
    let full = path::absolute(rules).ok()?;
    let directory = full.parent().filter(|it| it.ends_with(UDEV_RULES))?;
    Text::read(&directory.parent()?.with_file_name("fstab")).ok()
}

fn convert(
    number: u32,
    mut assigned: Assigned,
    fstab: Option<&Text>,
    notes: &mut ImportNotes,
) -> anyhow::Result<Option<Section>> {
    let Some(Setting { text, place }) = assigned.remove("disksize") else {
        return Ok(None);
    };
    let name = format!("zram{number}");
    let mut section = Section::new(&name, place.clone());
    if text.contains(['$', '%']) {
        return Err(place.error(format!(
            "only udev can work out {text:?}, and nothing in the file is run; import a copy with \
             the value written out"
        )));
    }
    section.set("size", kernel_size(&text, &place)?, &place);
    let commands = assigned
        .remove("RUN")
        .map_or_else(String::new, |it| it.text);
    let has_line = apply_fstab(&mut section, fstab, notes);
    if !has_line && (commands.contains("mkfs") || commands.contains("mke2fs")) {
        let note = "is left out: it is a disk, and where it is mounted is not known; to see that, \
                    import the rule from /etc/udev/rules.d";
        notes.add(&place, format!("{name} {note}"));
        return Ok(None);
    }
    match swapon_priority(&commands) {
        Some(priority) => values::set_priority(&mut section, priority, &place)?,
        None if has_line => {}
        None => notes.add(
            &place,
            format!("no fstab line was found, so {name} is taken for swap"),
        ),
    }
    if let Some(Setting { text, place }) = assigned.remove("recomp_algorithm") {
        assigned.retain(|name, _| name != "comp_algorithm");
        notes.add(
            &place,
            format!("recompression with {text} becomes auto, which does it by itself"),
        );
    } else if let Some(Setting { text, place }) = assigned.remove("comp_algorithm") {
        set_algorithm(&mut section, &text, &place, notes);
        if let Some(given) = assigned.remove("algorithm_params") {
            let parameters = given.text.split_whitespace();
            let parameters =
                parameters.filter(|it| !it.starts_with("algo=") && *it != "priority=0");
            set_parameters(&mut section, &text, parameters, &given.place, notes);
        }
    }
    for (attribute, setting) in assigned {
        match attribute.as_str() {
            "mem_limit" => set_limit(&mut section, &setting.text, &setting.place)?,
            "backing_dev" => set_backing(&mut section, &setting, notes),
            _ => notes.add(&setting.place, format!("{attribute} has no equivalent")),
        }
    }
    Ok(Some(section))
}

/// Sets the mount point, options and priority from the device's fstab line. Returns false if there is no
/// line.
fn apply_fstab(section: &mut Section, fstab: Option<&Text>, notes: &mut ImportNotes) -> bool {
    let sources = [
        format!("/dev/{}", section.name),
        format!("LABEL={}", section.name),
    ];
    for (place, line) in fstab.into_iter().flat_map(Text::statements) {
        if let Some(FstabLine {
            source,
            directory,
            kind,
            options: text,
        }) = FstabLine::parse(line)
            && sources.contains(&source)
        {
            if kind != "swap" {
                section.set("mount", directory.display(), &place);
            }
            set_options(section, &Setting { text, place }, notes);
            return true;
        }
    }
    false
}

fn swapon_priority(commands: &str) -> Option<&str> {
    let words = commands
        .split_once("swapon")?
        .1
        .split([' ', '=', '\'', ';']);
    let mut words = words.filter(|word| !word.is_empty());
    let flag = words.find(|word| word.starts_with("-p") || *word == "--priority")?;
    let attached = flag.strip_prefix("-p").filter(|it| !it.is_empty());
    attached.or_else(|| words.next())
}
