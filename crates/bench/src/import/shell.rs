//! Strips shell syntax from around a pasted result: prompts, comment marks, `echo` commands and pipes.

/// How many bytes at the start of a line are searched for a prompt or a command.
const MAX_PREFIX_BYTES: usize = 200;

/// Removes a leading comment mark, a prompt, and an `echo` that precedes a CSV row.
pub fn without_start(line: &str) -> &str {
    let line = after_mark(line).unwrap_or(line);
    let line = after_prompt(line).unwrap_or(line);
    // Remove the command only from a CSV row. In a table, `echo` would be the name of a machine.
    let row = after_command(line).filter(|row| row.contains(','));
    row.unwrap_or(line)
}

/// The start of `line`, up to its first comma.
fn head(line: &str) -> &str {
    let start = &line[..line.floor_char_boundary(MAX_PREFIX_BYTES)];
    start.split_once(',').map_or(start, |(head, _)| head)
}

fn after_mark(line: &str) -> Option<&str> {
    let line = line.trim_start();
    let marks = ["## ", "# ", "// ", "* ", "$ ", "% "];
    let spaced = marks.iter().find_map(|mark| line.strip_prefix(mark));
    // Without a space, require a lowercase letter: `#1` may be a name, and `#NAME?` is a spreadsheet error.
    spaced.or_else(|| (line.strip_prefix('#')).filter(|it| it.starts_with(char::is_lowercase)))
}

/// The text after a prompt such as `me@box:~$ `, `[me@box tmp]# ` or `bash-5.2$ `. `None` if there is no
/// prompt.
fn after_prompt(line: &str) -> Option<&str> {
    let head = head(line);
    let mut signs = head.match_indices(['$', '#', '%']).map(|(at, _)| at);
    let end = signs.find(|&at| {
        let before = &head[..at];
        let is_percentage = head[at..].starts_with('%') && before.ends_with(char::is_numeric);
        let names_a_place = before.contains(['@', '~']) || before.contains(":/");
        head[at + 1..].starts_with(' ')
            && !is_percentage
            && (names_a_place || before.contains("sh-") && !before.contains(' '))
    })?;
    Some(&line[end + 2..])
}

fn after_command(line: &str) -> Option<&str> {
    let line = line.trim_start();
    let mut rest = match head(line).split_once("<<<") {
        Some((command, _)) => &line[command.len() + "<<<".len()..],
        None => (line.strip_prefix("echo ")).or_else(|| line.strip_prefix("printf "))?,
    };
    for word in ["-e ", "-n ", r"'%s\n' ", r#""%s\n" "#] {
        rest = rest.trim_start();
        rest = rest.strip_prefix(word).unwrap_or(rest);
    }
    Some(rest.trim_start_matches([' ', '"', '\'']))
}

/// Removes a pipe, a redirection or a closing quote after a row's last field. `numbers` is the byte offset at
/// which the numeric fields start; before it, those characters may be part of a name.
pub fn without_end(row: &str, numbers: usize) -> &str {
    let end = row[numbers..].find(['|', '>', '&']);
    let row = end.map_or(row, |end| row[..numbers + end].trim_end());
    let is_unpaired = |quote: &char| row.matches(*quote).count() % 2 == 1;
    let mut quotes = ['"', '\''].into_iter().filter(is_unpaired);
    let unquoted = quotes.find_map(|quote| row.strip_suffix(quote));
    unquoted.map_or(row, |row| row.trim_end_matches(r"\n"))
}
