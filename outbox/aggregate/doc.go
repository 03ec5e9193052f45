// Package aggregate loads an aggregate by folding its stream, and saves new
// events at the version that was loaded.
//
// A [Repository] is built from a state type and one [On] function for each event
// type. An aggregate's version is its stream's revision: it also counts events
// that this build has no function for.
//
// Snapshots keep loading fast however long a stream grows. They are a private
// cache: they take no version, are not relayed, and one that cannot be trusted
// is passed over in favour of the events. Where those have been pruned or
// erased, Load fails; it never returns a partial state.
package aggregate
