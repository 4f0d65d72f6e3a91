//! How much more of the host's memory this process can have.

use std::fs;
use std::path::Path;

/// The names of what a version of Linux's control groups says of memory.
struct Version {
    /// As it is listed in `/proc/self/cgroup`, and its folder under the mount point.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The part of the usage that is cached files, which the kernel drops before it kills.
    droppable: &'static str,
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        droppable: "inactive_file",
    },
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        droppable: "total_inactive_file",
    },
];

/// The least of what the machine has available, and of the room in each control group that the process is
/// in. Pages count only once they have been touched.
pub(super) fn of_host() -> Option<usize> {
    from_files(&|path| fs::read_to_string(path).ok())
}

fn from_files(read: &dyn Fn(&Path) -> Option<String>) -> Option<usize> {
    let field = |path: &Path, name: &str| {
        let text = read(path)?;
        let mut words = text.split_whitespace().skip_while(|word| *word != name);
        words.nth(1)?.parse::<usize>().ok()
    };
    let room = |folder: &Path, version: &Version| {
        // A group with no limit says "max".
        let number = |name| read(&folder.join(name))?.trim().parse::<usize>().ok();
        let (limit, usage) = (number(version.limit)?, number(version.usage)?);
        let droppable = field(&folder.join("memory.stat"), version.droppable).unwrap_or(0);
        Some(limit.saturating_sub(usage.saturating_sub(droppable)))
    };
    let tightest = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let is_listed =
            |version: &&Version| controllers.split(',').any(|it| it == version.controller);
        let version = VERSIONS.iter().find(is_listed)?;
        let top = Path::new("/sys/fs/cgroup").join(version.controller);
        // In a container, the top is often the process's own group, and the path leads nowhere.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| room(&top.join(group), version)).min()
    };
    let machine = field(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let groups = read(Path::new("/proc/self/cgroup")).unwrap_or_default();
    groups.lines().filter_map(tightest).chain(machine).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(groups: &str, files: &[(&str, &str)]) -> Option<usize> {
        let machine = "MemFree: 1 kB\nMemAvailable:  100 kB\n";
        let always = [("/proc/meminfo", machine), ("/proc/self/cgroup", groups)];
        from_files(&|path| {
            let is_it = |(name, _): &&(&str, &str)| path == Path::new("/sys/fs/cgroup").join(name);
            always.iter().chain(files).find(is_it).map(|(_, text)| text.to_string())
        })
    }

    #[test]
    fn the_tightest_group_counts_and_cached_files_do_not() {
        let files = [
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.current", "100\n"),
            ("a/memory.max", "5000\n"),
            ("a/memory.current", "4000\n"),
            ("a/memory.stat", "active_file 7\ninactive_file 500\n"),
        ];
        assert_eq!(free("0::/a/b\n", &files), Some(1500));
        assert_eq!(free("0::/c\n", &files), Some(100 << 10));
    }

    #[test]
    fn a_container_of_version_1_has_its_group_at_the_top() {
        let files =
            [("memory/memory.limit_in_bytes", "900\n"), ("memory/memory.usage_in_bytes", "1000\n")];
        assert_eq!(free("5:cpu:/\n4:blkio,memory:/docker/1\n0::/\n", &files), Some(0));
        assert_eq!(from_files(&|_| None), None);
    }
}
