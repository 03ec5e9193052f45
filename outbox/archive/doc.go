// Package archive looks after a store's history.
//
//   - [NewHandler] serves it over HTTP, and a [Client] reads it from there, so
//     that a consumer with no access to the database can repair its gaps.
//   - [Backfill] brings existing rows into the log, as baseline events.
//   - [Export] and [Import] move it as JSON Lines. Package file reads such a
//     file as an archive, and [Extend] puts that behind a pruned log.
//   - [Prune] deletes old history that nothing needs any more.
//   - [EraseStreams] and [EraseTenant] remove personal data for good.
package archive
