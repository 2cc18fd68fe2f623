//! Finds and loads the config that a command works on.

use std::path::{Path, PathBuf};

use clap::Args;

use super::output::{Failure, show};
use crate::config::{self, Config};

const DEFAULT_FILES: [&str; 2] = ["weir.yaml", "/etc/weir/weir.yaml"];

#[derive(Args)]
pub struct File {
    /// The config file [default: $WEIR_CONFIG, ./weir.yaml, /etc/weir/weir.yaml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl File {
    /// As a command line would name it again.
    pub fn flag(&self) -> Option<String> {
        Some(format!(
            "-c {}",
            crate::text::shell_word(&self.config.as_ref()?.to_string_lossy())
        ))
    }

    /// The config that the command line or the environment names.
    fn named(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| {
            std::env::var_os("WEIR_CONFIG")
                .filter(|path| !path.is_empty())
                .map(PathBuf::from)
        })
    }

    /// As [`File::path`], but a config beside `other` comes before the usual places.
    pub fn path_for(&self, other: &Path) -> Result<PathBuf, Failure> {
        let beside = other.with_file_name(DEFAULT_FILES[0]);
        match self.named().is_none() && beside.exists() {
            true => Ok(beside),
            false => self.path(),
        }
    }

    pub fn path(&self) -> Result<PathBuf, Failure> {
        let named = self.named();
        let usual = || {
            DEFAULT_FILES
                .iter()
                .map(PathBuf::from)
                .find(|path| path.exists())
        };
        let help = "there is no ./weir.yaml or /etc/weir/weir.yaml; name a config with -c FILE, or try `weir demo`";
        named.or_else(usual).ok_or_else(|| help.to_owned().into())
    }
}

/// Loads a config for a command that does not serve it, and shows its warnings.
pub fn load(path: &Path) -> Result<Config, Failure> {
    let config = config::load(path).config?;
    show(&config.warnings);
    Ok(config)
}
