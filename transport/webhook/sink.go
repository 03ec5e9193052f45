// Package webhook is a sink that POSTs each message to one URL. The body is the
// payload, the envelope travels as CloudEvents binary-mode headers, and the id,
// time and body are signed as Standard Webhooks specifies.
//
// Streams are sent in parallel, and each stream's messages one after another. The
// answer decides what becomes of a message:
//
//	2xx                                        accepted
//	500, 409, 423, 424, 425                    failed: retried, and held if it keeps failing
//	401 to 405, 407, 408, 410, 421, 426, 429,
//	3xx, other 5xx, no answer                  an outage: retried for ever, after any Retry-After
//	other 4xx                                  refused: held at once
//
// Redirects are not followed. Errors name the host, and no other part of the URL.
package webhook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/outbox"
)

var errFollowsFailed = errors.New("webhook: an earlier message of the stream was not accepted")

// A Sink sends messages to one endpoint.
type Sink struct {
	endpoint *url.URL
	config   SinkConfig
	signers  []*standardwebhooks.Webhook
	client   *http.Client
}

// KeepsOrder is true: a message is sent only once the one before it in its stream was accepted.
func (*Sink) KeepsOrder() bool { return true }

// Close closes idle connections.
func (s *Sink) Close() error {
	s.client.CloseIdleConnections()
	return nil
}

// Ping checks that the endpoint answers an OPTIONS request, with any status.
func (s *Sink) Ping(ctx context.Context) error {
	_, err := s.do(ctx, http.MethodOptions, s.config.Header.Clone(), nil)
	return err
}

// Publish implements [outbox.Sink]. Once it meets an outage it starts no more requests.
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	results := make([]error, len(batch))
	var outage atomic.Pointer[outbox.UnavailableError]
	var failed atomic.Bool
	var senders errgroup.Group
	senders.SetLimit(s.config.Concurrency)
	for _, lane := range lanes(batch) {
		senders.Go(func() error {
			var stopped error
			for _, i := range lane {
				if results[i] = stopped; stopped != nil {
					continue
				}
				if met := outage.Load(); met != nil {
					results[i] = met
				} else if results[i] = s.post(ctx, batch[i]); results[i] == nil {
					continue
				}
				failed.Store(true)
				stopped = errFollowsFailed
				if met, ok := errors.AsType[*outbox.UnavailableError](results[i]); ok {
					outage.CompareAndSwap(nil, met)
					stopped = met
				}
			}
			return nil
		})
	}
	_ = senders.Wait() // the senders' errors are in results
	if !failed.Load() {
		return nil
	}
	shareLongestWait(results)
	return results
}

// lanes groups the batch's indexes by stream. A message with no stream is alone.
func lanes(batch []outbox.Message) [][]int {
	var lanes [][]int
	laneOf := map[outbox.Stream]int{}
	for i, m := range batch {
		lane, ok := laneOf[m.Stream]
		if !ok || !m.HasStream() {
			lane, lanes = len(lanes), append(lanes, nil)
			laneOf[m.Stream] = lane
		}
		lanes[lane] = append(lanes[lane], i)
	}
	return lanes
}

// shareLongestWait makes every outage in results ask for the longest wait among them.
func shareLongestWait(results []error) {
	var outages []*outbox.UnavailableError
	var longest time.Duration
	for _, err := range results {
		if outage, ok := errors.AsType[*outbox.UnavailableError](err); ok {
			outages, longest = append(outages, outage), max(longest, outage.RetryAfter)
		}
	}
	for _, outage := range outages {
		outage.RetryAfter = longest
	}
}

func (s *Sink) post(ctx context.Context, m outbox.Message) error {
	answer, err := s.do(ctx, http.MethodPost, s.header(m), m.Payload)
	if err != nil {
		return outbox.Unavailable(err, 0)
	}
	return answer.outcome(s.endpoint.Host)
}

func (s *Sink) do(ctx context.Context, method string, header http.Header, body []byte) (answer, error) {
	request, err := http.NewRequestWithContext(ctx, method, s.endpoint.String(), bytes.NewReader(body))
	if err == nil {
		request.Header = header
		var response *http.Response
		if response, err = s.client.Do(request); err == nil {
			defer response.Body.Close()
			_, _ = io.CopyN(io.Discard, response.Body, 64<<10) // a connection is reused only once read to the end
			return answer{response.StatusCode, response.Header}, nil
		}
	}
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err // the path or the query may be a credential
	}
	return answer{}, fmt.Errorf("webhook: %s: %w", s.endpoint.Host, err)
}
