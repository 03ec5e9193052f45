// Package consumer applies messages once each and in version order, whatever
// the broker repeats or reorders.
//
// A [Consumer] is an outbox.Sink, so a relay or a broker's source feeds it. For
// a batch, in one transaction, it locks the streams' version rows, gates each
// message, runs the handlers and records the ids in its inbox. A message that it
// cannot apply yet is held in the database, with the later ones of its stream,
// and only then acknowledged.
//
// There are three kinds of [Handler]:
//
//   - A projection ([Table.Project], [Table.ProjectShared]) is a pure function of a row and
//     an event. Rows are loaded and saved once a batch, and can be rebuilt.
//   - A transactional handler ([Handle]) runs any SQL in the batch's transaction.
//   - An effect ([Effect]) calls the outside world, at least once, with no
//     transaction open.
//
// [Consumer.Run] also does the work that no message prompts: retries, effects,
// the repair of gaps from an archive, and what operators ask for.
package consumer

// To follow one batch, read in this order:
//
//	publish.go        deals it out to workers and rounds
//	round.go          is one transaction: lock (locks.go), read, decide, write
//	gate.go           decides what becomes of each message, given its lane.go
//	project.go        runs the handlers, as do transactional.go and effects.go
//	isolate.go        halves a round that failed, and failure.go judges the culprit
//
// run.go starts what comes later: release.go for held messages, repair.go for
// gaps, and rebuild_worker.go, whose method work lists a rebuild's stages.
