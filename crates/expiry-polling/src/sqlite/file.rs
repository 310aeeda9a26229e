//! Binds a handle to the file that it first opened, and detects when that file is deleted or replaced.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use expiry_core::{Error, Result};

/// Linux's limit for one path.
const MAX_SYMLINK_DEPTH: usize = 40;

/// Makes `path` absolute and free of symbolic links, so that a deploy which replaces a link, or a change of the working
/// directory, does not affect later connections. The file need not exist yet.
pub fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINK_DEPTH {
        let (Some(directory), Some(file_name)) = (path.parent(), path.file_name()) else { break };
        let directory = fs::canonicalize(directory)?;
        match fs::read_link(directory.join(file_name)) {
            Ok(target) => path = directory.join(target),
            Err(_) => return Ok(directory.join(file_name)),
        }
    }
    Ok(path)
}

/// SQLite keeps writing to a file that was deleted or replaced, where no other process sees the timers.
pub struct FileIdentity {
    path: PathBuf,
    file_id: (u64, u64),
}

impl FileIdentity {
    pub fn read(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file_id: read_file_id(&path)?, path })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        match read_file_id(&self.path) {
            Ok(file_id) if file_id == self.file_id => Ok(()),
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(()),
            Ok(_) | Err(_) => Err(Error::permanently_unavailable(format_args!(
                "the SQLite file {:?} was deleted, moved or replaced while it was open; connect again",
                self.path
            ))),
        }
    }
}

/// The device and inode. It does not open the file, because closing a descriptor would drop SQLite's POSIX locks.
fn read_file_id(path: &Path) -> io::Result<(u64, u64)> {
    cfg_select! {
        unix => {
            use std::os::unix::fs::MetadataExt;
            fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
        }
        // Windows does not let a file that SQLite has open be deleted or replaced.
        _ => { fs::metadata(path).map(|_| (0, 0)) }
    }
}

/// Whether SQLite reads `path` as something other than a file's path.
pub fn is_special_name(path: &str) -> bool {
    matches!(path, "" | ":memory:") || path.starts_with("file:")
}
