// Package contracttest catches a broken event in go test, from the bytes that
// the outbox really holds. It needs no server and no cgo.
//
//   - [NewStore] and [Capture] run real commands and return what they committed.
//   - [Expect] and [ExpectNone] check which events those are.
//   - [Bind] checks them against a consumer's handlers, and [Deliver] applies them.
//   - [RecordSamples] and [Samples] carry a producer's events to a consumer's repository.
//   - [Requirements.Record] and [Satisfy] carry a consumer's needs to a producer's.
//   - A [Matrix] checks that no order, repeat or failure changes a projection's rows.
//
// Files are rewritten only when [UpdateVariable] is set, and never in CI.
package contracttest
