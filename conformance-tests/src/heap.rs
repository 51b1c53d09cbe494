//! How much memory this process has allocated.

use std::{alloc::System, sync::OnceLock};

pub use cap::Cap;

/// Set by [`count_allocations`](crate::count_allocations).
pub static ALLOCATOR: OnceLock<&Cap<System>> = OnceLock::new();

/// Gives the test program an allocator that counts. Call it once, before [`run`](crate::run).
/// Without it, the case that measures a client's memory shows as ignored.
///
/// It is a macro because a program has only one allocator, which a library must not choose for it.
#[macro_export]
macro_rules! count_allocations {
    () => {{
        #[global_allocator]
        static COUNTING: $crate::heap::Cap<::std::alloc::System> =
            $crate::heap::Cap::new(::std::alloc::System, usize::MAX);
        $crate::heap::ALLOCATOR.get_or_init(|| &COUNTING);
    }};
}

/// The bytes in use, if they are counted.
pub(crate) fn allocated() -> Option<usize> {
    ALLOCATOR.get().map(|allocator| allocator.allocated())
}
