//! Text for a terminal or a page.

use unicode_width::UnicodeWidthStr;

/// Makes control characters visible, so that a name which a client chose cannot command the
/// terminal or forge a line.
pub fn printable(text: &str) -> String {
    let is_hidden = |letter: char| {
        letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|letter| {
            if is_hidden(letter) {
                letter.escape_default().to_string()
            } else {
                letter.into()
            }
        })
        .collect()
}

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    if number < 1_000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1_000), number % 1_000)
    }
}

/// In up to two units: `45 s`, `6 days 12 h`. A wait of under a day is rounded up.
pub fn roughly(span: std::time::Duration) -> String {
    let seconds = span
        .as_secs()
        .saturating_add(u64::from(span.subsec_nanos() > 0));
    let (minutes, hours) = (seconds.div_ceil(60), seconds.saturating_add(1_800) / 3_600);
    let (first, rest, unit) = match seconds {
        ..120 => return format!("{seconds} s"),
        _ if minutes < 60 => return format!("{minutes} min"),
        _ if minutes < 24 * 60 => (format!("{} h", minutes / 60), minutes % 60, "min"),
        _ => (counted(hours / 24, "day"), hours % 24, "h"),
    };
    if rest == 0 {
        first
    } else {
        format!("{first} {rest} {unit}")
    }
}

/// As one argument in a shell's command line.
pub fn shell_word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"@%+=:,./_-".contains(&byte);
    if !text.is_empty() && text.bytes().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// `1 limit`, `2 limits`.
pub fn counted(number: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        grouped(number),
        if number == 1 { "" } else { "s" }
    )
}

/// Rows in columns, each line ended and led by `indent`. Columns of numbers are set to the right,
/// and every cell is made [printable].
pub fn table(indent: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows
        .into_iter()
        .map(|row| row.iter().map(|cell| printable(cell)).collect())
        .collect();
    let column = |index: usize| rows.iter().filter_map(move |row| row.get(index));
    let is_number = |cell: &String| {
        !cell.is_empty()
            && cell
                .bytes()
                .all(|byte| byte.is_ascii_digit() || byte == b',')
    };
    let layout = |index| {
        let is_numeric = column(index).count() > 1 && column(index).skip(1).all(is_number);
        (
            column(index).map(|cell| cell.width()).max().unwrap_or(0),
            is_numeric,
        )
    };
    let layouts: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0))
        .map(layout)
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&layouts)
            .map(|(cell, &(width, is_numeric))| {
                let padding = " ".repeat(width - cell.width());
                if is_numeric {
                    padding + cell
                } else {
                    format!("{cell}{padding}")
                }
            });
        format!(
            "{indent}{}\n",
            cells.collect::<Vec<_>>().join("  ").trim_end()
        )
    };
    rows.iter().map(line).collect()
}

/// A [`table`] whose first row is `heading`.
pub fn headed_table(
    indent: &str,
    heading: Vec<String>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    table(indent, [heading].into_iter().chain(rows))
}

/// A row of [`table`], from anything that can be shown.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

/// Makes text safe to stand in a page, as content or as a quoted attribute.
pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

/// The mark with which some editors begin a file in UTF-8.
pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_by_the_width_that_a_terminal_gives() {
        let rows = [row!["東京", "a"], row!["Mu\u{308}ller", "b"]];
        assert_eq!(super::table("", rows), "東京    a\nMu\u{308}ller  b\n");
    }
}
