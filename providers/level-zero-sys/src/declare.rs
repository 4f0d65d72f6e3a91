//! Macros that declare an item of `ze_api.h` once: for Rust, and in a list for the header test.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(
            #[doc = concat!("`", stringify!($value), "`")]
            pub const $name: $type = $value;
        )*

        #[cfg(test)]
        pub(crate) fn constant_claims() -> Vec<String> {
            vec![$(crate::header_test::Constant::claim(&$name, stringify!($name))),*]
        }
    };
}

macro_rules! structs {
    ($(
        $(#[$doc:meta])*
        $name:ident $(= $stype:ident)? { $($field:ident: $type:ty,)* }
    )*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name {
                $(
                    #[doc = concat!("`", stringify!($name), "::", stringify!($field), "`")]
                    pub $field: $type,
                )*
            }

            /// All zero, but for the right `stype` where there is one.
            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is made of integers and raw pointers.
                    let zeroed: Self = unsafe { std::mem::zeroed() };
                    Self { $(stype: $stype,)? ..zeroed }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) fn struct_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = stringify!($name);
                claims.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                claims.push(format!("_Alignof({name}) == {}", align_of::<$name>()));
                $(claims.push(crate::header_test::field_claim(
                    name,
                    stringify!($field),
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                ));)*
            )*
            claims
        }
    };
}

macro_rules! functions {
    ($($need:ident $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        /// The Level Zero loader, with a method for each of its calls.
        pub struct Loader {
            /// `zelCheckIsLoaderInTearDown`, which an old loader lacks.
            is_tearing_down: Option<extern "C" fn() -> bool>,
            $($name: Option<unsafe extern "C" fn($($type),*) -> ze_result_t>,)*
        }

        #[allow(clippy::too_many_arguments)]
        impl Loader {
            /// # Safety
            ///
            /// A symbol of `library` with a Level Zero name is that function, and the library
            /// stays loaded for as long as the result is used.
            pub(crate) unsafe fn resolve(library: &Library) -> Result<Self, LoadError> {
                // SAFETY: the caller's promise; the header test checks the signatures.
                unsafe {
                    Ok(Self {
                        is_tearing_down: optional(library, "zelCheckIsLoaderInTearDown")?,
                        $($name: $need(library, stringify!($name))?,)*
                    })
                }
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`, which is ", stringify!($need))]
                /// in a loader. A call that the loader lacks gives
                /// [`ZE_RESULT_ERROR_UNSUPPORTED_FEATURE`]. Once the process is ending and the
                /// loader has let its drivers go, none is made, and the result is
                /// [`ZE_RESULT_ERROR_UNINITIALIZED`].
                ///
                /// # Safety
                ///
                /// The arguments, and the calls that other threads make meanwhile, are as the
                /// specification requires.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> ze_result_t {
                    if self.is_tearing_down.is_some_and(|ask| ask()) {
                        return ZE_RESULT_ERROR_UNINITIALIZED;
                    }
                    match self.$name {
                        // SAFETY: the caller's promise.
                        Some(function) => unsafe { function($($argument),*) },
                        None => ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                    }
                }
            )*
        }

        #[cfg(test)]
        impl Loader {
            fn with_no_calls() -> Self {
                Self { is_tearing_down: None, $($name: None,)* }
            }
        }

        #[cfg(test)]
        pub(crate) fn function_claims() -> Vec<String> {
            use crate::header_test::function_claim;
            vec![$(function_claim(stringify!($name), &[$(stringify!($type)),*])),*]
        }
    };
}
