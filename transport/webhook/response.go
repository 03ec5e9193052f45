package webhook

import (
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/postrider/postrider/outbox"
)

// maxRetryAfter keeps one wrong answer from stopping a route for good.
const maxRetryAfter = time.Hour

type answer struct {
	status int
	header http.Header
}

// outcome says what the answer means for its message. The error leaves out the
// body, which could repeat a credential and would be stored.
func (a answer) outcome(host string) error {
	status := a.status
	if status/100 == 2 {
		return nil
	}
	err := fmt.Errorf("webhook: %s answered %d %s", host, status, http.StatusText(status))
	switch status {
	case http.StatusInternalServerError, http.StatusConflict, http.StatusLocked, http.StatusFailedDependency, http.StatusTooEarly:
		return err
	case http.StatusUnauthorized, http.StatusPaymentRequired, http.StatusForbidden, http.StatusNotFound,
		http.StatusMethodNotAllowed, http.StatusProxyAuthRequired, http.StatusRequestTimeout, http.StatusGone,
		http.StatusMisdirectedRequest, http.StatusUpgradeRequired, http.StatusTooManyRequests:
		// These are about the endpoint, and every message would get the same.
	default:
		switch status / 100 {
		case 3:
			err = fmt.Errorf("%w; redirects are not followed, so give the final URL", err)
		case 4:
			return outbox.Permanent(err)
		}
	}
	return outbox.Unavailable(err, retryAfter(a.header))
}

// retryAfter reads seconds or a date. It measures a date by the receiver's own clock.
func retryAfter(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	if until, err := http.ParseTime(text); err == nil {
		now, err := http.ParseTime(header.Get("Date"))
		if err != nil {
			now = time.Now()
		}
		return min(max(until.Sub(now), 0), maxRetryAfter)
	}
	seconds, _ := strconv.ParseUint(text, 10, 32) // 0 if malformed, and the largest if out of range
	return min(time.Duration(seconds)*time.Second, maxRetryAfter)
}
