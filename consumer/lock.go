package consumer

import (
	"hash/crc32"
	"slices"

	"github.com/postrider/postrider/internal/sqldb"
)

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
	_, err := sqldb.Column[int64](tx, sqldb.Hot+`SELECT count(pg_advisory_xact_lock(key)) FROM unnest($1::bigint[]) key`, slices.Compact(locks))
	return err
}
