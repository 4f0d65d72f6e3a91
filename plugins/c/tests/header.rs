//! The header is what the source generates. `SUBPOOL_WRITE_HEADER=1` writes it.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_root_or_default(folder);
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let (mut generated, path) = (Vec::new(), folder.join("include/subpool.h"));
    builder.generate().unwrap().write(&mut generated);
    if std::env::var_os("SUBPOOL_WRITE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == generated, "run this with SUBPOOL_WRITE_HEADER=1");
}
