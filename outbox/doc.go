// Package outbox stores events in the transaction that causes them, and reads
// them back in order.
//
// A [Store] is one installation's tables in a PostgreSQL or SQLite database.
// [Store.Append] adds events to a [Stream] inside the caller's transaction, so
// they exist if and only if it commits. A [Recorder] collects an aggregate's
// events, including those that need an id which the database has yet to assign.
//
// The log is append-only. A [Reader] follows it without missing a slow commit
// or waiting for one, and the store is also an [Archive] of each stream.
//
// [Message], [Sink] and [Source] are the shape of everything downstream: the
// relay sends batches to a sink, a broker is a sink and a source, and a
// consumer is a sink.
package outbox
