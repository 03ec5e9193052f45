package gormtx_test

import (
	"testing"

	"github.com/postrider/postrider/internal/testdb"
)

func TestMain(m *testing.M) {
	testdb.ExamplesNeed(testdb.Program("initdb"))
	m.Run()
}
