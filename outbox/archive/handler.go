package archive

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/postrider/postrider/outbox"
)

// All allows every value, in a list of a [Grant].
const All = "*"

// A Grant is what the bearer of a token may read. Neither list may be empty.
type Grant struct {
	// Token has at least 16 characters.
	Token       string   `json:"token"`
	Tenants     []string `json:"tenants"`
	StreamTypes []string `json:"stream-types"`
}

// HandlerConfig holds a handler's settings.
type HandlerConfig struct {
	// Grants needs at least one entry.
	Grants []Grant
	// Logger gets the archive's failures, which clients are not shown. It is
	// slog.Default() by default.
	Logger *slog.Logger
}

const (
	minTokenLength  = 16
	maxSpans        = 1000 // in one request
	maxRequestBytes = 8 << 20
	// stallTimeout is how long either side waits for the other to go on.
	stallTimeout = time.Minute
)

type fetchRequest struct {
	Spans []outbox.Span `json:"spans"`
}

type headsRequest struct {
	outbox.Selection
	After outbox.Stream `json:"after"`
}

// A frame is one line of a response. A whole response has an End, and only last.
type frame struct {
	Message *outbox.Message `json:"message,omitempty"`
	Head    *outbox.Head    `json:"head,omitempty"`
	End     *ending         `json:"end,omitempty"`
}

type ending struct {
	Pruned    []outbox.Head `json:"pruned,omitempty"`
	Forbidden string        `json:"forbidden,omitempty"`
	Failed    bool          `json:"failed,omitempty"`
}

type handler struct {
	archive outbox.Archive
	// Keyed by digest, so that the time of a look-up tells nothing of a token.
	grants map[[sha256.Size]byte]outbox.Selection
	logger *slog.Logger
}

// NewHandler serves an archive to a [Client]. It answers POST …/fetch and
// POST …/heads under whatever prefix it is mounted.
func NewHandler(archive outbox.Archive, config HandlerConfig) (http.Handler, error) {
	if archive == nil || len(config.Grants) == 0 {
		return nil, errors.New("archive: a handler needs an archive and at least one entry in Grants")
	}
	h := &handler{archive, map[[sha256.Size]byte]outbox.Selection{}, cmp.Or(config.Logger, slog.Default())}
	for i, grant := range config.Grants {
		digest := sha256.Sum256([]byte(grant.Token))
		if err := checkToken(grant.Token); err != nil {
			return nil, fmt.Errorf("archive: Grants[%d]: %w", i, err)
		}
		if len(grant.Tenants) == 0 || len(grant.StreamTypes) == 0 {
			return nil, fmt.Errorf("archive: Grants[%d] must list its Tenants and StreamTypes; %q allows all", i, All)
		}
		if _, taken := h.grants[digest]; taken {
			return nil, fmt.Errorf("archive: Grants[%d] repeats an earlier Token", i)
		}
		h.grants[digest] = outbox.Selection{Tenants: allowed(grant.Tenants), StreamTypes: allowed(grant.StreamTypes)}
	}
	return h, nil
}

func checkToken(token string) error {
	if len(token) < minTokenLength || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return fmt.Errorf("the Token must be at least %d ASCII characters, with no spaces", minTokenLength)
	}
	return nil
}

func allowed(values []string) []string {
	if slices.Contains(values, All) {
		return nil
	}
	return slices.Clone(values)
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	granted, known := h.grants[sha256.Sum256([]byte(token))]
	switch endpoint := path.Base(r.URL.Path); {
	case !known || !strings.EqualFold(scheme, "Bearer"):
		w.Header().Set("WWW-Authenticate", "Bearer")
		http.Error(w, "the bearer token is missing or unknown", http.StatusUnauthorized)
	case endpoint != "fetch" && endpoint != "heads":
		http.NotFound(w, r)
	case r.Method != http.MethodPost:
		w.Header().Set("Allow", http.MethodPost)
		http.Error(w, "use POST", http.StatusMethodNotAllowed)
	case endpoint == "fetch":
		h.fetch(w, r, granted)
	default:
		h.heads(w, r, granted)
	}
}

func readRequest(w http.ResponseWriter, r *http.Request, into any) bool {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(stallTimeout))
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestBytes))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil {
		http.Error(w, "the request: "+err.Error(), http.StatusBadRequest)
		return false
	}
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	return true
}

// fetch serves the spans that it may, so that one forbidden stream holds up no other.
func (h *handler) fetch(w http.ResponseWriter, r *http.Request, granted outbox.Selection) {
	var request fetchRequest
	if !readRequest(w, r, &request) {
		return
	}
	if len(request.Spans) > maxSpans {
		http.Error(w, fmt.Sprintf("%d spans, over the limit of %d", len(request.Spans), maxSpans), http.StatusBadRequest)
		return
	}
	var end ending
	spans := slices.DeleteFunc(request.Spans, func(span outbox.Span) bool {
		if !granted.Contains(span.Stream) {
			end.Forbidden = fmt.Sprintf("the token may not read stream %q", span.Stream)
		}
		return !granted.Contains(span.Stream) || checkText(span.Tenant, span.Type, span.ID) != nil
	})
	if len(spans) == 0 && end.Forbidden != "" {
		http.Error(w, end.Forbidden, http.StatusForbidden)
		return
	}
	send := sender(w)
	err := h.archive.Fetch(r.Context(), spans, func(batch []outbox.Message) error {
		for i := range batch {
			if err := send(frame{Message: &batch[i]}, i == len(batch)-1); err != nil {
				return err
			}
		}
		return nil
	})
	if pruned, ok := errors.AsType[*outbox.PrunedError](err); ok {
		end.Pruned = pruned.Heads
	} else {
		end.Failed = h.failed(r, err)
	}
	_ = send(frame{End: &end}, true)
}

func (h *handler) heads(w http.ResponseWriter, r *http.Request, granted outbox.Selection) {
	var request headsRequest
	if !readRequest(w, r, &request) {
		return
	}
	after := request.After
	if err := checkText(slices.Concat(request.Tenants, request.StreamTypes, []string{after.Tenant, after.Type, after.ID})...); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	// To leave out what was asked for by name would pass for "there is none".
	if !narrow(&request.Tenants, granted.Tenants) || !narrow(&request.StreamTypes, granted.StreamTypes) {
		http.Error(w, "the token may not read all of those tenants and stream types", http.StatusForbidden)
		return
	}
	heads, err := h.archive.Heads(r.Context(), request.Selection, after)
	send := sender(w)
	for i := range heads {
		if send(frame{Head: &heads[i]}, false) != nil {
			return
		}
	}
	_ = send(frame{End: &ending{Failed: h.failed(r, err)}}, true)
}

// narrow turns "every value" into those granted, and reports whether all asked for are.
func narrow(asked *[]string, granted []string) bool {
	if len(*asked) == 0 {
		*asked = granted
	}
	return granted == nil || !slices.ContainsFunc(*asked, func(value string) bool { return !slices.Contains(granted, value) })
}

func (h *handler) failed(r *http.Request, err error) bool {
	if err != nil && r.Context().Err() == nil {
		h.logger.Error("the archive could not be read", "error", err)
	}
	return err != nil
}

// sender returns a function that writes frames. The last of a batch must be flushed.
func sender(w http.ResponseWriter) func(f frame, flush bool) error {
	w.Header().Set("Content-Type", "application/jsonl")
	w.Header().Set("Cache-Control", "no-store")
	out := bufio.NewWriterSize(w, 64<<10)
	controller, encoder := http.NewResponseController(w), json.NewEncoder(out)
	return func(f frame, flush bool) error {
		_ = controller.SetWriteDeadline(time.Now().Add(stallTimeout))
		if err := encoder.Encode(f); err != nil || !flush {
			return err
		}
		return out.Flush()
	}
}

// checkText refuses what no name can hold, and PostgreSQL would not take.
func checkText(values ...string) error {
	for _, value := range values {
		if !utf8.ValidString(value) || strings.ContainsRune(value, 0) {
			return fmt.Errorf("%q must be UTF-8 with no NUL", value)
		}
	}
	return nil
}
