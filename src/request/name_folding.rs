//! The spellings of a name that count as one.

use std::fmt;

use caseless::Caseless;
use phonenumber::country;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// What kind of name is folded. Folding a name again changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Name,
    Email,
    /// A user name in MediaWiki, which is read as the title of a page.
    Wiki,
    /// With the region of numbers that have no country code.
    Phone(country::Id),
}

impl Fold {
    pub fn apply(self, name: &[u8]) -> String {
        let plain = fold(name);
        let narrower = match self {
            Fold::Name => None,
            Fold::Email => mailbox(&plain),
            Fold::Wiki => wiki_name(name),
            Fold::Phone(region) => phone_number(&plain, region),
        };
        narrower.unwrap_or(plain)
    }
}

/// This spelling is part of a limit's identity.
impl fmt::Display for Fold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fold::Name => f.write_str("folded"),
            Fold::Email => f.write_str("folded as an email address"),
            Fold::Wiki => f.write_str("folded as a wiki's user name"),
            Fold::Phone(region) => write!(f, "folded as a phone number in {}", region.as_ref()),
        }
    }
}

/// The address without a `+tag`, and for Gmail without dots.
fn mailbox(address: &str) -> Option<String> {
    let (local, domain) = address.rsplit_once('@')?;
    let local = local
        .split('+')
        .next()
        .filter(|bare| !bare.is_empty())
        .unwrap_or(local);
    Some(match domain.trim_end_matches('.') {
        "gmail.com" | "googlemail.com" => format!("{}@gmail.com", local.replace('.', "")),
        domain => format!("{local}@{domain}"),
    })
}

/// With HTML's entities decoded, and without underscores, a namespace such as `User:`, or a `#fragment`.
fn wiki_name(name: &[u8]) -> Option<String> {
    let title = fold(html_escape::decode_html_entities(&as_text(name)).as_bytes());
    let name = title.split('#').next()?.rsplit(':').next()?;
    Some(name.replace(['_', '&'], "")).filter(|name| !name.is_empty())
}

/// The number in E.164. `None` for what is no phone number, since the same field may take a user's name.
fn phone_number(text: &str, region: country::Id) -> Option<String> {
    /// With fewer digits it is no subscriber's number, and with more than this it is none at all.
    const DIGITS: std::ops::RangeInclusive<usize> = 6..=24;
    let text = &text.chars().map(as_ascii_digit).collect::<String>();
    let count = |text: &str| text.bytes().filter(u8::is_ascii_digit).count();
    if text.contains('@') || !DIGITS.contains(&count(text)) {
        return None;
    }
    // An extension comes after a whole number. Applications ignore any other mark between digits.
    let is_mark = |letter: char| letter.is_ascii_alphabetic() || ";,#~".contains(letter);
    let end = text
        .match_indices(is_mark)
        .map(|(at, _)| at)
        .find(|&at| count(&text[..at]) >= 10);
    let kept = |letter: &char| letter.is_ascii_digit() || *letter == '+';
    let digits: String = text[..end.unwrap_or(text.len())]
        .chars()
        .filter(kept)
        .collect();
    let plus = if digits.starts_with('+') { "+" } else { "" };
    let number =
        phonenumber::parse(Some(region), format!("{plus}{}", digits.replace('+', ""))).ok()?;
    Some(number.format().mode(phonenumber::Mode::E164).to_string())
}

/// Libraries for phone numbers read the digits of the Arabic, Indic and Thai scripts too.
fn as_ascii_digit(letter: char) -> char {
    let zeros = [0x660, 0x6F0, 0xE50]
        .into_iter()
        .chain((0x966..=0xDE6).step_by(0x80));
    let mut values = zeros.filter_map(|zero| u32::from(letter).checked_sub(zero));
    values
        .find_map(|value| char::from_digit(value, 10))
        .unwrap_or(letter)
}

/// The form in which a name is counted: without letter case, white space, accents, invisible
/// characters or Unicode compatibility forms. It merges more than most applications do, since a
/// spelling that it missed would be a new allowance.
pub fn fold(name: &[u8]) -> String {
    fold_up_to(name, usize::MAX)
}

/// The first `most` characters of the folded name. The work stops there, so a long name is cheap to
/// rule out.
pub(super) fn fold_up_to(name: &[u8], most: usize) -> String {
    if name.is_ascii() {
        let letters = name.iter().filter(|byte| byte.is_ascii_graphic());
        return letters
            .take(most)
            .map(|byte| char::from(byte.to_ascii_lowercase()))
            .collect();
    }
    fold_unicode(&as_text(name)).take(most).collect()
}

/// A form may say that it is in Latin-1 or Windows-1252, and backends then read it so. Bytes that
/// are not UTF-8 therefore stand for those letters.
pub(super) fn as_text(name: &[u8]) -> String {
    name.utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars().chain(as_latin(chunk.invalid())))
        .collect()
}

/// As Latin-1, with the letters that Windows-1252 adds.
pub fn as_latin(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes.iter().map(|byte| match byte {
        0x8A | 0x9A => 'š',
        0x8C | 0x9C => 'œ',
        0x8E | 0x9E => 'ž',
        0x9F => 'ÿ',
        _ => char::from(*byte),
    })
}

pub(super) fn fold_unicode(name: &str) -> impl Iterator<Item = char> {
    name.nfkd()
        .default_case_fold()
        .nfkd()
        .default_case_fold()
        .filter(|&letter| {
            !(letter.is_whitespace() || letter.is_control() || is_combining_mark(letter))
        })
        .filter(|&letter| !is_invisible(letter))
        .map(without_stroke)
}

/// Unicode's default-ignorable characters that are not combining marks.
fn is_invisible(letter: char) -> bool {
    matches!(u32::from(letter), 0xAD | 0x61C | 0x115F | 0x1160 | 0x180E | 0x200B..=0x200F | 0x202A..=0x202E
        | 0x2060..=0x206F | 0xFEFF | 0xFFF0..=0xFFF8 | 0x1BCA0..=0x1BCA3 | 0x1D173..=0x1D17A | 0xE0000..=0xE0FFF)
}

/// Letters that have no decomposition, but that upper-casing or a database collation treats as
/// their plain form.
fn without_stroke(letter: char) -> char {
    match letter {
        'ı' => 'i',
        'ø' => 'o',
        'ł' => 'l',
        'đ' | 'ð' => 'd',
        'ħ' => 'h',
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::{Fold, country, fold};

    #[test]
    fn a_name_in_latin_1_is_the_same_name() {
        for spelling in [&b"s\xe4m"[..], b"\xa0sam\xa0\x85", b"\x8aAM", b"sa\xadm"] {
            assert_eq!(fold(spelling), "sam");
        }
    }

    #[test]
    fn spellings_of_one_mailbox_or_phone_fold_together() {
        let phones = [
            "+44 7700 900123",
            "07700900123",
            "0044 (0)7700-900123",
            " 447700900123",
            "tel:+44-7700-900123;ext=1",
            "０７７００900123",
            "٠٧٧٠٠۹۰۰१२३",
        ];
        let cases = [
            (
                Fold::Email,
                "pat@example.test",
                &["Pat+1@example.test", "pat+a+b@example.test."][..],
            ),
            (Fold::Email, "pat@gmail.com", &["p.a.t+x@GoogleMail.com"]),
            (Fold::Email, "p.at@example.test", &[]),
            (
                Fold::Wiki,
                "wikiadmin",
                &["_Wiki__admin", "User_:Wiki admin#1", "Wiki&nbsp;admin"],
            ),
            (Fold::Phone(country::Id::GB), "+447700900123", &phones),
            (
                Fold::Phone(country::Id::US),
                "+12025550123",
                &["(202) 555-0123", "1-202-555-0123", "011 1 202 555 0123"],
            ),
            (Fold::Phone(country::Id::GB), "pat1", &["Pat1"]),
        ];
        for (kind, folded, spellings) in cases {
            for spelling in spellings.iter().chain([&folded]) {
                assert_eq!(kind.apply(spelling.as_bytes()), folded, "{spelling}");
            }
        }
    }

    #[test]
    fn spellings_of_one_name_fold_together() {
        for name in [
            "PAT@example.test",
            " pat@example.test\t",
            "pät@example.test",
            "ｐａｔ@example.test",
            "p\u{200b}at@example.test",
        ] {
            assert_eq!(fold(name.as_bytes()), "pat@example.test", "{name:?}");
        }
        assert_eq!(fold("STRAßE admın".as_bytes()), "strasseadmin");
        assert_ne!(fold(b"pat1"), fold(b"pat2"));
    }
}
