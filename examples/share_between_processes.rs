//! A parent exports a block, and its child opens it and changes it.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use subpool::providers::Host;
use subpool::sharing::{Exporter, Importer};
use subpool::strategies::Arena;
use subpool::{PoolManager, SubPool};

fn main() -> Result<(), Box<dyn Error>> {
    let mapping = |(): &()| Ok(SubPool::new(Host::new().with_shared_pages(true)));
    let manager = PoolManager::<(), Arena, _>::builder(mapping).build()?;

    if std::env::var_os("AS_CHILD").is_some() {
        let mut handle = Vec::new();
        std::io::stdin().read_to_end(&mut handle)?;
        let block = Importer::new(manager.sub_pool(&())?).open(&handle)?;
        // SAFETY: the parent has written this byte, and leaves it alone until we have ended.
        unsafe { *block.as_ptr() *= 2 };
        return Ok(block.close()?);
    }

    let block = manager.allocate(&(), 5 << 20, 256)?;
    // SAFETY: the block is ours, and neither it nor a neighbour has a Rust value in it.
    let export = unsafe {
        block.as_ptr().write(21);
        Exporter::new()?.export(manager.registry(), block.as_non_null())?
    };

    // The handle is plain bytes, so any channel will do.
    let mut child = Command::new(std::env::current_exe()?)
        .env("AS_CHILD", "1")
        .stdin(Stdio::piped())
        .spawn()?;
    child.stdin.take().ok_or("the child has no input")?.write_all(export.as_bytes())?;
    assert!(child.wait()?.success());

    // SAFETY: the child has ended.
    assert_eq!(unsafe { block.as_ptr().read() }, 42);
    println!("The child doubled the parent's 21.");
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
