//! The password hashes of an `htpasswd` file: bcrypt, and Apache's MD5.

use std::fmt;

use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

const APR1: &str = "$apr1$";
const CRYPT_ALPHABET: &[u8; 64] =
    b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
/// The highest cost that `htpasswd` writes. One check at that cost takes several seconds.
const MAX_BCRYPT_COST: u32 = 17;
/// `htpasswd` takes no longer password, and the time for MD5 grows with the length.
const MAX_PASSWORD: usize = 256;

/// A hash that is well formed, as the file has it.
#[derive(Clone)]
pub struct PasswordHash(String);

impl PasswordHash {
    /// `None` for a hash of any other kind, or a damaged one.
    pub fn parse(text: &str) -> Option<PasswordHash> {
        let is_valid = match apr1_parts(text) {
            Some((salt, digest)) => salt.len() <= 8 && digest.len() == 22,
            None => (text.parse::<bcrypt::HashParts>())
                .is_ok_and(|parts| (4..=MAX_BCRYPT_COST).contains(&parts.get_cost())),
        };
        is_valid.then(|| PasswordHash(text.to_owned()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// This is slow on purpose, so it must not run on a worker.
    pub fn matches(&self, password: &[u8]) -> bool {
        match apr1_parts(&self.0) {
            _ if password.len() > MAX_PASSWORD => false,
            Some((salt, digest)) => apr1(password, salt.as_bytes())
                .ct_eq(digest.as_bytes())
                .into(),
            None => bcrypt::verify(password, &self.0).unwrap_or(false),
        }
    }
}

/// The salt and the digest.
fn apr1_parts(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix(APR1)?.split_once('$')
}

/// Apache's variant of MD5-crypt, as its 22 characters.
fn apr1(password: &[u8], salt: &[u8]) -> Vec<u8> {
    let alternate = Md5::digest([password, salt, password].concat());
    let mut text = [password, APR1.as_bytes(), salt].concat();
    text.extend(alternate.iter().cycle().take(password.len()));
    let bits =
        (0..usize::BITS - password.len().leading_zeros()).map(|bit| password.len() >> bit & 1);
    text.extend(bits.map(|bit| if bit == 1 { 0 } else { password[0] }));
    let mut digest = Md5::digest(text);
    for round in 0..1_000 {
        let (first, last) = match round % 2 {
            0 => (&digest[..], password),
            _ => (password, &digest[..]),
        };
        let unless_divisible = |divisor, part| if round % divisor == 0 { &[][..] } else { part };
        digest = Md5::digest(
            [
                first,
                unless_divisible(3, salt),
                unless_divisible(7, password),
                last,
            ]
            .concat(),
        );
    }
    let groups: [&[usize]; 6] = [
        &[0, 6, 12],
        &[1, 7, 13],
        &[2, 8, 14],
        &[3, 9, 15],
        &[4, 10, 5],
        &[11],
    ];
    let encode = |group: &[usize]| {
        let number = group
            .iter()
            .fold(0, |number, &at| number << 8 | usize::from(digest[at]));
        (0..=group.len()).map(move |digit| CRYPT_ALPHABET[number >> (6 * digit) & 63])
    };
    groups.into_iter().flat_map(encode).collect()
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(a password's hash)")
    }
}
