use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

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
    fold_unicode(&String::from_utf8_lossy(name))
        .take(most)
        .collect()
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
    use super::fold;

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
