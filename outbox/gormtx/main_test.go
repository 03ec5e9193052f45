package gormtx_test

import (
	"testing"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
)

func TestMain(m *testing.M) {
	transporttest.ExamplesNeed(testdb.Program("initdb"))
	m.Run()
}
