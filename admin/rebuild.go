package admin

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A Projection is a consumer that has tables to rebuild.
type Projection struct {
	Database string `json:"database"`
	Consumer string `json:"consumer"`
	// Revision built its rows, and BuildRevision is the newest that has run lately.
	Revision      int `json:"revision"`
	BuildRevision int `json:"build_revision"`
	// NeedsRebuild says why its rows may not be what the running build would make.
	NeedsRebuild string `json:"needs_rebuild,omitempty"`
	// RebuildError says why its latest rebuild failed, or is not moving.
	RebuildError string `json:"rebuild_error,omitempty"`
	// Rebuild is its latest rebuild or reconciliation, if there has been one.
	Rebuild *consumer.Rebuild `json:"rebuild"`
}

// Projections lists the consumers that have projections, and their latest rebuilds.
func (a *Admin) Projections(ctx context.Context) ([]Projection, error) {
	projections := []Projection{}
	for _, d := range a.databases {
		var found []Projection
		err := d.view(ctx, func(tx *sqldb.Tx) (err error) {
			found, err = readProjections(tx, d.Name)
			return err
		})
		if err != nil {
			return nil, err
		}
		for _, p := range found {
			if rebuild, err := consumer.LatestRebuild(ctx, d.Store, p.Consumer); err == nil {
				p.Rebuild = &rebuild
			} else if !errors.Is(err, consumer.ErrNoRebuild) {
				return nil, d.explain(err)
			}
			projections = append(projections, p)
		}
	}
	return projections, nil
}

func readProjections(tx *sqldb.Tx, database string) (projections []Projection, err error) {
	skipped := map[string][]string{}
	err = tx.Query(func(rows *sql.Rows) error {
		var name, eventType string
		err := rows.Scan(&name, &eventType)
		skipped[name] = append(skipped[name], eventType)
		return err
	}, `SELECT consumer, type FROM postrider.skipped_types ORDER BY type`)
	if err != nil {
		return nil, err
	}
	err = tx.Query(func(rows *sql.Rows) error {
		p := Projection{Database: database}
		var text []byte
		var projected []string
		if err := errors.Join(rows.Scan(&p.Consumer, &p.Revision, &p.BuildRevision, &text, &p.RebuildError), json.Unmarshal(text, &projected)); err != nil {
			return err
		}
		missed := slices.DeleteFunc(skipped[p.Consumer], func(eventType string) bool { return !slices.Contains(projected, eventType) })
		if p.BuildRevision > p.Revision {
			p.NeedsRebuild = fmt.Sprintf("its rows are of revision %d and its code is of revision %d", p.Revision, p.BuildRevision)
		} else if len(missed) > 0 {
			p.NeedsRebuild = "it now handles " + strings.Join(missed, ", ") + ", which it used to ignore"
		}
		projections = append(projections, p)
		return nil
	}, `SELECT consumer, revision, build_revision, build_types,
			coalesce((SELECT error FROM postrider.rebuilds b WHERE b.consumer = v.consumer AND state NOT IN ('done', 'cancelled')), '')
		FROM postrider.revisions v WHERE build_types <> '[]' ORDER BY consumer`)
	return projections, err
}

// Rebuild asks a running consumer to rebuild its projections or, with
// CompareOnly, to reconcile them. It returns at once; [Admin.LatestRebuild] follows the work.
// A refusal, as for a consumer that is stopped, matches [consumer.ErrCannotRebuild].
func (a *Admin) Rebuild(ctx context.Context, name string, options consumer.RebuildOptions) (rebuild consumer.Rebuild, err error) {
	action := Action{Verb: "rebuild"}
	if options.CompareOnly {
		action.Verb = "reconcile"
	} else if options.Accept {
		action.Reason = "accepting any differences"
	}
	if options.Stream != (outbox.Stream{}) {
		action.Target = " " + options.Stream.String()
	}
	err = a.change(ctx, ConsumerOwner(name), action, func(ctx context.Context, store *outbox.Store, name string) (err error) {
		rebuild, err = consumer.RequestRebuild(ctx, store, name, options)
		return err
	})
	return rebuild, err
}

// LatestRebuild returns the progress or the result of a consumer's latest rebuild.
func (a *Admin) LatestRebuild(ctx context.Context, name string) (consumer.Rebuild, error) {
	_, store, err := a.locate(ctx, ConsumerOwner(name))
	if err != nil {
		return consumer.Rebuild{}, err
	}
	rebuild, err := consumer.LatestRebuild(ctx, store, name)
	return rebuild, noRebuild(err, "consumer %s has never been rebuilt", name)
}

// AcceptRebuild lets a rebuild that has stopped at its differences cut over.
func (a *Admin) AcceptRebuild(ctx context.Context, name string) error {
	err := a.change(ctx, ConsumerOwner(name), Action{Verb: "accept-rebuild"}, consumer.AcceptRebuild)
	return noRebuild(err, "consumer %s has no rebuild that waits to be accepted", name)
}

// CancelRebuild ends a rebuild, and leaves the live tables as they are.
func (a *Admin) CancelRebuild(ctx context.Context, name string) error {
	err := a.change(ctx, ConsumerOwner(name), Action{Verb: "cancel-rebuild"}, consumer.CancelRebuild)
	return noRebuild(err, "consumer %s has no rebuild under way", name)
}

func noRebuild(err error, format, name string) error {
	if errors.Is(err, consumer.ErrNoRebuild) {
		return notFound(format, name)
	}
	return err
}
