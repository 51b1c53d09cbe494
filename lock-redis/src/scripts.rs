//! The Lua scripts, each put together from the files that it needs.

use std::sync::LazyLock;

/// The `VERSION` in `layout.lua`.
pub(crate) const FORMAT_VERSION: u8 = 1;

pub(crate) struct Script {
    pub source: &'static str,
    pub hash: LazyLock<String>,
}

macro_rules! script {
    ($name:ident: $($file:literal),+) => {
        pub(crate) static $name: Script = Script {
            source: concat!(
                include_str!("lua/layout.lua"),
                include_str!("lua/shard.lua"),
                $(include_str!(concat!("lua/", $file))),+
            ),
            hash: LazyLock::new(|| redis::Script::new($name.source).get_hash().to_owned()),
        };
    };
}

script!(APPLY: "ops.lua", "line.lua", "queue.lua", "apply.lua");
script!(READ: "read.lua");
script!(SCAN: "scan.lua");
