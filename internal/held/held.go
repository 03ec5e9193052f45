// Package held is the one way in which a route or a consumer holds a stream.
//
// Held messages queue in lanes, one for each stream. Only the first of a lane,
// its head, is ever tried; its reason says what it waits for.
package held

import (
	"crypto/sha256"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/postrider/postrider/outbox"
)

// A Reason says why a message is held.
type Reason string

// The reasons.
const (
	Behind     Reason = "behind"      // an earlier message of its stream is held
	Gap        Reason = "gap"         // an earlier version has not arrived
	Unhandled  Reason = "unhandled"   // no running build knows its type
	NoBaseline Reason = "no_baseline" // its stream began with no opening event
	Retry      Reason = "retry"       // it failed, and will be tried again
	Dead       Reason = "dead"        // a consumer gave up on it
	Rejected   Reason = "rejected"    // a route's sink will never take it
	Queued     Reason = "queued"      // its effect has yet to start
	Running    Reason = "running"     // a process has claimed its effect
)

// StartWithin is how soon a claimed effect starts. One that cannot is handed back,
// so that a pause or an erasure has only this long to wait.
const StartWithin = 200 * time.Millisecond

// An Owner is a route or a consumer, as named in the tables.
type Owner string

// Route returns the owner for a route's name.
func Route(name string) Owner { return Owner("route:" + name) }

// Consumer returns the owner for a consumer's name.
func Consumer(name string) Owner { return Owner("consumer:" + name) }

var ownerName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)

// CheckName checks the name of a route or a consumer.
func CheckName(name string) error {
	if !ownerName.MatchString(name) {
		return fmt.Errorf("the Name %q must be 1 to 63 letters, digits, '_', '.' and '-', and start with a letter or digit", name)
	}
	return nil
}

// Lane returns the queue in which a message would wait. One with no stream has
// a lane to itself.
func Lane(m *outbox.Message) string {
	if m.HasStream() {
		return m.Stream.String()
	}
	return "#" + url.PathEscape(m.ID)
}

// An Entry is a held message as it was read.
type Entry struct {
	Seq  int64
	Lane string
	// Message has only its ID, Version, Type and Erased unless it came from Load.
	Message  outbox.Message
	Reason   Reason
	Attempts int
	// Discard is an operator's reason to drop the message when its turn comes.
	Discard string
	// Ready is false while it waits for its next try, or for an operator.
	Ready bool
	// Claim is that of its Hold, until it runs out.
	Claim int64
}

// Never is the Delay of a message that no timer will retry.
const Never time.Duration = -1

// A Hold is a message to be held, or the new state of one that is.
type Hold struct {
	Message  *outbox.Message
	Reason   Reason
	Err      error
	Attempts int
	Delay    time.Duration
	// Claim replaces the Delay of one that is Running. It is when the claim runs
	// out, by the database's clock, and so also tells that claim from a later one.
	Claim int64
	// Discard is the Entry's, by which Put notices an operator's newer mark.
	Discard string
}

const maxTextBytes = 4096

// Text makes any string fit to store and to read.
func Text(s string) string {
	if len(s) > maxTextBytes {
		s = s[:maxTextBytes] + "…"
	}
	return strings.ReplaceAll(strings.ToValidUTF8(s, "\uFFFD"), "\x00", "\uFFFD")
}

// ErrorText is Text for an error, which may be nil.
func ErrorText(err error) string {
	if err == nil {
		return ""
	}
	return Text(err.Error())
}

// particulars are the parts of an error that differ from message to message:
// UUIDs, words with a digit, and quoted text with a digit. Other quoted text
// usually names a field or a constraint, and so tells causes apart.
var particulars = regexp.MustCompile(`(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|"[^"\s]*\d[^"\s]*"|\w*\d\w*`)

// Cause is the same for the owner's messages of one type that failed alike.
func (o Owner) Cause(eventType, errorText string) string {
	firstLine, _, _ := strings.Cut(errorText, "\n") // a panic's stack follows
	return fmt.Sprintf("%.5x", sha256.Sum256(fmt.Appendf(nil, "%s %q %s", o, eventType, particulars.ReplaceAllString(firstLine, "#"))))
}
