// A device's trace, for snapshots and for those who follow it as it grows.

#pragma once

#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "pools.h"

namespace subpool_torch {

using namespace c10::CachingDeviceAllocator;
using Stack = std::shared_ptr<c10::GatheredContext>;

// What a thread has said about the calls that it is making.
inline thread_local std::vector<std::string> compile_contexts;
inline thread_local std::string user_metadata;

struct Recording {
    size_t most_entries;
    std::set<TraceEntry::Action> skipped;
};

// Appends to a queue that keeps only its latest entries.
template <class Entry>
void push_bounded(std::deque<Entry> &entries, Entry entry, size_t most) {
    entries.push_back(std::move(entry));
    while (entries.size() > most) entries.pop_front();
}

struct History {
    std::optional<Recording> recording;
    std::vector<AllocatorTraceTracker> trackers;
    std::deque<TraceEntry> entries;

    bool is_followed() const { return recording || !trackers.empty(); }

    void add(TraceEntry entry) {
        entry.compile_context_ = compile_contexts.empty() ? "N/A" : compile_contexts.back();
        if (entry.user_metadata_.empty()) entry.user_metadata_ = user_metadata;
        for (const auto &tracker : trackers) tracker(entry);
        if (recording && !recording->skipped.count(entry.action_))
            push_bounded(entries, std::move(entry), recording->most_entries);
    }
};

}  // namespace subpool_torch
