mod definitions;
mod install;
mod ports;
mod process;
mod released_binary;
mod server;

pub use definitions::{Kind, is_rocketmq_broker_registered};
pub use install::cache_dir;
pub use ports::Ports;
pub use released_binary::install_released_binary;
pub use server::{Server, ServerBuilder};

/// The environment variable that holds the URL of the shared server `name`, such as `POSTGRES`.
pub fn url_variable(name: &str) -> String {
    format!("EXPIRY_TEST_{}_URL", name.to_uppercase())
}
