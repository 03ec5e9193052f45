package tickets

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/postrider/postrider/outbox"
)

// The limits of the HTTP API.
const (
	MaxBodyBytes = 16 << 10
	MaxPageSize  = 1000
)

// NewHandler serves one tenant's tickets. The caller authenticates each request
// and passes it to the handler of its tenant, so none can name another's.
//
//	POST /tickets              {"requester", "subject", "priority"}
//	POST /tickets/{id}/assign  {"assignee"}
//	POST /tickets/{id}/start, /resolve, /close, /reopen
//	GET  /tickets/{id}
//	GET  /tickets?after=ID&limit=N
//
// A command's body may have "expected_version", and is then refused at any other.
func NewHandler(tickets *Repository, tenant string, logger *slog.Logger) http.Handler {
	a := api{tickets: tickets, tenant: tenant}
	mux := http.NewServeMux()
	route := func(pattern string, status int, serve endpoint) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			r.Body = http.MaxBytesReader(w, r.Body, MaxBodyBytes)
			status := status
			body, err := serve(r)
			if err != nil {
				if status = statusOf(err); status == http.StatusInternalServerError {
					logger.ErrorContext(r.Context(), "request failed", "route", pattern, "error", err)
					err = errors.New("internal error")
				}
				body = map[string]string{"error": err.Error()}
			}
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(status)
			_ = json.NewEncoder(w).Encode(body) // fails only if the client has gone
		})
	}
	route("POST /tickets", http.StatusCreated, a.open)
	route("POST /tickets/{id}/assign", http.StatusOK, a.assign)
	route("POST /tickets/{id}/start", http.StatusOK, a.command((*Ticket).Start))
	route("POST /tickets/{id}/resolve", http.StatusOK, a.command((*Ticket).Resolve))
	route("POST /tickets/{id}/close", http.StatusOK, a.command((*Ticket).Close))
	route("POST /tickets/{id}/reopen", http.StatusOK, a.command((*Ticket).Reopen))
	route("GET /tickets/{id}", http.StatusOK, a.get)
	route("GET /tickets", http.StatusOK, a.list)
	return mux
}

type endpoint func(*http.Request) (body any, err error)

type api struct {
	tickets *Repository
	tenant  string
}

func (a api) open(r *http.Request) (any, error) {
	var body struct {
		Requester string   `json:"requester"`
		Subject   string   `json:"subject"`
		Priority  Priority `json:"priority"`
	}
	if err := decode(r, &body); err != nil {
		return nil, err
	}
	t, err := Open(a.tenant, body.Requester, body.Subject, cmp.Or(body.Priority, Normal), time.Now())
	if err != nil {
		return nil, err
	}
	err = a.tickets.Add(r.Context(), t)
	return t.State(), err
}

type precondition struct {
	ExpectedVersion *int64 `json:"expected_version"`
}

func (a api) assign(r *http.Request) (any, error) {
	var body struct {
		precondition
		Assignee string `json:"assignee"`
	}
	if err := decode(r, &body); err != nil {
		return nil, err
	}
	return a.update(r, body.precondition, func(t *Ticket, now time.Time) error { return t.Assign(body.Assignee, now) })
}

func (a api) command(run func(*Ticket, time.Time) error) endpoint {
	return func(r *http.Request) (any, error) {
		var body precondition
		if err := decode(r, &body); err != nil {
			return nil, err
		}
		return a.update(r, body, run)
	}
}

func (a api) update(r *http.Request, only precondition, run func(*Ticket, time.Time) error) (State, error) {
	return a.tickets.Update(r.Context(), a.tenant, pathID(r), func(t *Ticket) error {
		if s := t.State(); only.ExpectedVersion != nil && *only.ExpectedVersion != s.Version {
			return &outbox.ConflictError{Stream: s.Stream(), Expected: *only.ExpectedVersion, Actual: s.Version}
		}
		return run(t, time.Now())
	})
}

func (a api) get(r *http.Request) (any, error) {
	return a.tickets.Get(r.Context(), a.tenant, pathID(r))
}

func (a api) list(r *http.Request) (any, error) {
	after, err := strconv.ParseInt(cmp.Or(r.FormValue("after"), "0"), 10, 64)
	if err != nil {
		return nil, fmt.Errorf("%w: after must be a ticket id", ErrInvalid)
	}
	limit, err := strconv.Atoi(cmp.Or(r.FormValue("limit"), "100"))
	if err != nil || limit < 1 || limit > MaxPageSize {
		return nil, fmt.Errorf("%w: limit must be from 1 to %d", ErrInvalid, MaxPageSize)
	}
	states, err := a.tickets.List(r.Context(), a.tenant, ID(after), limit+1)
	page := map[string]any{"tickets": states}
	if len(states) > limit {
		page["tickets"], page["next"] = states[:limit], states[limit-1].ID.String()
	}
	return page, err
}

// pathID returns 0, which no ticket has, for what is not an id.
func pathID(r *http.Request) ID {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		return 0
	}
	return ID(id)
}

// decode takes an empty body as an empty object.
func decode(r *http.Request, body any) error {
	decoder := json.NewDecoder(transform.NewReader(r.Body, unicode.BOMOverride(encoding.UTF8Validator)))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(body)
	if err == nil {
		_, err = decoder.Token()
		err = cmp.Or(err, errors.New("there is more than one JSON value"))
	}
	if !errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: the body: %w", ErrInvalid, err)
	}
	return nil
}

func statusOf(err error) int {
	switch {
	case errors.As(err, new(*http.MaxBytesError)):
		return http.StatusRequestEntityTooLarge
	case errors.Is(err, ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, ErrTransition), errors.As(err, new(*outbox.ConflictError)):
		return http.StatusConflict
	}
	return http.StatusInternalServerError
}
