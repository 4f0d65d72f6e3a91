//! Gives the library's symbols the version that they have in UMF 1.
//!
//! A program that was built for another UMF, whose functions have the same names and other types, then
//! binds to its own.

use std::env::var;
use std::error::Error;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let script = Path::new(&var("OUT_DIR")?).join("versions.map");
    std::fs::write(&script, "UMF_1.0 {};\n")?;
    // Only LLVM's linker takes this script beside rustc's own. Rust's toolchains come with it.
    let sysroot = Command::new(var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let (sysroot, host) = (String::from_utf8(sysroot)?, var("HOST")?);
    println!("cargo::rustc-cdylib-link-arg=-B{}/lib/rustlib/{host}/bin/gcc-ld", sysroot.trim());
    println!("cargo::rustc-cdylib-link-arg=-fuse-ld=lld");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", script.display());
    Ok(())
}
