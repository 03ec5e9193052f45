// Package watermill joins Postrider and Watermill, in both directions.
//
//   - [NewSink] makes a sink of any message.Publisher, so that a relay can reach
//     every broker that Watermill can.
//   - [NewSource] makes a source of any message.Subscriber.
//   - [Handler] makes a Router handler of a consumer, or of any other sink.
//   - [NewLogSchema] lets a watermill-sql publisher append to Postrider's log.
//
// The payload travels untouched, and the envelope as metadata named "ce_…".
// Durability and ordering are those of the publisher and subscriber given.
package watermill
