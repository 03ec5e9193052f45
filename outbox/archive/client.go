package archive

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/outbox"
)

// ClientConfig holds a client's settings.
type ClientConfig struct {
	// Token is the bearer token. It is required.
	Token string
	// Timeout is how long the server may take over one message, 1 minute by default.
	Timeout time.Duration
	// Transport is http.DefaultTransport by default.
	Transport http.RoundTripper
}

// A Client is an [outbox.Archive] that another process serves with [NewHandler].
// Failures of the network or the server are marked [outbox.Unavailable].
type Client struct {
	base   *url.URL
	config ClientConfig
	http   *http.Client
}

// ErrForbidden reports a token that is unknown, or may not read what was asked for.
// It is marked [outbox.Permanent].
var ErrForbidden = outbox.Permanent(errors.New("access is denied"))

const maxHeads = 100_000 // in one response

// NewClient returns a client for the URL at which the handler is mounted. It does not connect.
func NewClient(baseURL string, config ClientConfig) (*Client, error) {
	base, err := url.Parse(baseURL)
	if err != nil || base.Scheme != "http" && base.Scheme != "https" || base.Host == "" || base.User != nil || base.RawQuery != "" {
		return nil, errors.New("archive: the URL must be http[s]://HOST/PATH, with no password or query")
	}
	if err := errors.Join(checkToken(config.Token), setting.Default("Timeout", &config.Timeout, stallTimeout)); err != nil {
		return nil, fmt.Errorf("archive: %w", err)
	}
	// A redirect could lead the token elsewhere.
	noRedirects := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Client{base, config, &http.Client{Transport: config.Transport, CheckRedirect: noRedirects}}, nil
}

// Fetch implements [outbox.Archive]. Streams that the token may not read give
// [ErrForbidden], once the others have been served.
func (c *Client) Fetch(ctx context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	var pruned []outbox.Head
	var forbidden error
	for chunk := range slices.Chunk(spans, maxSpans) {
		asked := map[outbox.Stream]bool{}
		for _, span := range chunk {
			asked[span.Stream] = true
		}
		var batch []outbox.Message
		var size int
		err := c.post(ctx, "fetch", fetchRequest{chunk}, func(f frame, frameBytes int) (err error) {
			switch {
			case f.End != nil:
				pruned = append(pruned, f.End.Pruned...)
			case f.Message == nil || !asked[f.Message.Stream] || f.Message.Validate() != nil:
				return errors.New("archive: the server sent something that was not asked for")
			default:
				batch, size = append(batch, *f.Message), size+frameBytes
			}
			if len(batch) > 0 && (f.End != nil || len(batch) == outbox.DefaultBatchSize || size >= outbox.DefaultBatchBytes) {
				err, batch, size = each(batch), nil, 0
			}
			return err
		})
		if errors.Is(err, ErrForbidden) {
			forbidden = err
		} else if err != nil {
			return err
		}
	}
	if len(pruned) > 0 {
		return errors.Join(forbidden, &outbox.PrunedError{Heads: pruned})
	}
	return forbidden
}

// Heads implements [outbox.Archive]. An empty selection is all that the token may read.
func (c *Client) Heads(ctx context.Context, selection outbox.Selection, after outbox.Stream) ([]outbox.Head, error) {
	var heads []outbox.Head
	err := c.post(ctx, "heads", headsRequest{selection, after}, func(f frame, _ int) error {
		if f.End != nil {
			return nil
		}
		if f.Head == nil || f.Head.Compare(after) <= 0 || len(heads) == maxHeads {
			return errors.New("archive: the server sent heads out of order, or too many")
		}
		heads, after = append(heads, *f.Head), f.Head.Stream
		return nil
	})
	if err != nil {
		return nil, err
	}
	return heads, nil
}

var errStalled = errors.New("the server did not answer in time")

func (c *Client) post(parent context.Context, endpoint string, body any, each func(frame, int) error) error {
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	watchdog := time.AfterFunc(c.config.Timeout, func() { cancel(errStalled) })
	defer watchdog.Stop()
	outage := func(err error) error {
		if parent.Err() != nil {
			return parent.Err()
		}
		return outbox.Unavailable(fmt.Errorf("archive at %s: %w", c.base.Host, err), 0)
	}

	text, _ := json.Marshal(body) // strings and numbers always encode
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.base.JoinPath(endpoint).String(), bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+c.config.Token)
	request.Header.Set("Content-Type", "application/json")
	response, err := c.http.Do(request)
	if err != nil {
		return outage(err)
	}
	defer response.Body.Close()
	if status := response.StatusCode; status != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 300))
		err := fmt.Errorf("status %d: %q", status, bytes.TrimSpace(reason))
		if status >= 500 || status == http.StatusTooManyRequests {
			return outage(err)
		}
		if status == http.StatusUnauthorized || status == http.StatusForbidden {
			err = fmt.Errorf("%w: %w", ErrForbidden, err)
		}
		return fmt.Errorf("archive at %s: %w", c.base.Host, err)
	}

	lines := bufio.NewScanner(response.Body)
	lines.Buffer(make([]byte, 64<<10), maxLineBytes)
	for lines.Scan() {
		var f frame
		if json.Unmarshal(lines.Bytes(), &f) != nil {
			break
		}
		watchdog.Stop()
		if err := each(f, len(lines.Bytes())); err != nil {
			return err
		}
		watchdog.Reset(c.config.Timeout)
		switch {
		case f.End == nil:
		case f.End.Failed:
			return outage(errors.New("it could not read its history; its log says why"))
		case f.End.Forbidden != "":
			return fmt.Errorf("archive at %s: %w: %.300q", c.base.Host, ErrForbidden, f.End.Forbidden)
		default:
			return nil
		}
	}
	return outage(errors.Join(errors.New("the response was cut short, or is not an archive's"), lines.Err()))
}
