//! Names the shared library by its ABI's version.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsubpool.so.0");
}
