// Package gormtx lets a GORM transaction append to the outbox.
package gormtx

import (
	"gorm.io/gorm"

	"github.com/postrider/postrider/outbox"
)

// From adapts the *gorm.DB of a Transaction callback, a Begin or a hook for
// [outbox.Store.Append]. GORM gives a pool the same type, so for one that is in
// no transaction, Append returns [outbox.ErrNotTransaction].
func From(db *gorm.DB) outbox.Tx {
	tx, _ := db.Statement.ConnPool.(outbox.Tx)
	return tx
}
