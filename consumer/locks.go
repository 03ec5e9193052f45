package consumer

import (
	"database/sql"
	"hash/crc32"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
)

// frozenAfter is how long a process may keep locks without using them, beyond
// the time that a handler may take.
const frozenAfter = 15 * time.Second

// enter takes the lock by which a pause waits for the rounds in flight.
func (r *round) enter() error {
	idle := frozenAfter
	if r.transactional {
		idle += r.config.HandlerTimeout
	}
	if err := r.tx.Guard(idle); err != nil {
		return err
	}
	return r.tx.LockShared(string(r.owner))
}

// lockTenants keeps a tenant's tombstone apart from the rounds with messages that it
// may erase, which no lane's lock covers. Rounds with only streams go on.
func (r *round) lockTenants() error {
	switch {
	case slices.ContainsFunc(r.items, isTenantsTombstone):
		return r.tx.Lock("tenants/" + r.config.Name)
	case slices.ContainsFunc(r.items, func(it *item) bool { return !it.HasStream() && it.Stream.Tenant != "" }):
		return r.tx.LockShared("tenants/" + r.config.Name)
	}
	return nil
}

// lockLanes locks the streams' rows in sorted order, creating missing ones. It
// also advances them as if all will go well, which saves a second write when it does.
func (r *round) lockLanes() error {
	set := sqldb.NewSet("lane text", "version bigint")
	for _, l := range r.sorted {
		if l.stream {
			set.Add(l.key, l.written)
		}
	}
	if set.Len() == 0 {
		return nil
	}
	var key sql.RawBytes
	var ref, previous, written, erased, passed int64
	return r.tx.Query(func(rows *sql.Rows) error {
		if err := rows.Scan(&key, &ref, &previous, &written, &erased, &passed); err != nil {
			return err
		}
		l := r.lanes[string(key)]
		l.ref, l.version, l.written, l.erased = ref, previous, written, erased
		l.passedBefore, l.passed = passed, passed
		return nil
	}, sqldb.Hot+`INSERT INTO postrider.applied AS a (consumer, lane, version) SELECT $1, lane, version FROM {set} WHERE true
		ON CONFLICT (consumer, lane) DO UPDATE SET previous = a.version, version = greatest(a.version, excluded.version)
		RETURNING lane, ref, previous, version, erased, passed`, r.config.Name, set)
}

// lockLoose locks the messages with no stream whose effects are to run, so that none is
// queued while its result is recorded. For other handlers, the inbox's key is enough.
func (r *round) lockLoose() error {
	var locks []int64
	for _, it := range r.items {
		if r.effects && !it.HasStream() {
			locks = append(locks, keyLock(r.tx.LockKey("loose/"+r.config.Name), it.laneKey))
		}
	}
	return lockAll(r.tx, locks)
}

// lockHeld makes any other change to the items' rows either come before the round, which
// then sees it, or wait for it. No erasure or discard matters to an effect that has succeeded.
func (r *round) lockHeld() error {
	var seqs []int64
	for _, it := range r.items {
		if it.stored && (!it.ran || it.failure != nil) {
			seqs = append(seqs, it.seq)
		}
	}
	return held.Lock(r.tx, seqs)
}

// keyLocks is how many advisory locks stand for all the keys of one kind. A lock
// for each key could exhaust the server's lock table.
const keyLocks = 256

// keyLock returns the lock that stands for key, among those that base names.
func keyLock(base int64, key string) int64 {
	return base&^(keyLocks-1) + int64(crc32.ChecksumIEEE([]byte(key))%keyLocks)
}

// lockAll takes locks in order, so that rounds cannot deadlock on them.
func lockAll(tx *sqldb.Tx, locks []int64) error {
	if !tx.IsPostgres() || len(locks) == 0 {
		return nil
	}
	slices.Sort(locks)
	_, err := tx.Column[int64](sqldb.Hot+`SELECT count(pg_advisory_xact_lock(key)) FROM unnest($1::bigint[]) key`, slices.Compact(locks))
	return err
}
