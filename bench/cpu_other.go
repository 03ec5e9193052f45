//go:build !unix

package main

import (
	"errors"
	"time"
)

func processorTime() time.Duration { panic(failure{errors.ErrUnsupported}) }
