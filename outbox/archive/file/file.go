// Package file reads an exported file as an [outbox.Archive], for repair and
// rebuild. It links SQLite, in which it indexes the file.
//
// A file knows of no erasure that came after it. Put it behind the live log with
// [archive.Extend], which does.
package file

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/connect"
)

// An Archive is the history in one file.
type Archive struct {
	outbox.Archive
	store *outbox.Store
	dir   string
}

// Open checks the whole file by the rules of [archive.Import], and keeps a copy of
// it in a private temporary folder until Close.
func Open(ctx context.Context, path string) (*Archive, error) {
	source, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	dir, err := os.MkdirTemp("", "postrider-archive-")
	if err != nil {
		return nil, err
	}
	store, err := connect.Open("sqlite:"+filepath.Join(dir, "index.db"), outbox.Config{MaxPayloadBytes: math.MaxInt32})
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	a := &Archive{store, store, dir}
	if err = store.Migrate(ctx); err == nil {
		_, err = archive.Import(ctx, store, source, archive.ImportConfig{Relay: true})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", path, err), a.Close())
	}
	return a, nil
}

// Close deletes the copy.
func (a *Archive) Close() error { return errors.Join(a.store.Close(), os.RemoveAll(a.dir)) }
