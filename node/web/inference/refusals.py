"""Reports errors in the shape that OpenAI's API gives them."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from market.base.errors import InputError, TensorbidError
from node.poster.stages.interface import BudgetSpentError, PipelineClosedError

log = logging.getLogger(__name__)

_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "2"},
}
_TYPES = {
    HTTPStatus.PAYMENT_REQUIRED: "insufficient_quota",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}


class ApiError(TensorbidError):
    def __init__(
        self,
        message: str,
        status: int = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        is_ours = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        kind = _TYPES.get(self.status, "server_error" if is_ours else "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def api_error_for(error: Exception) -> ApiError:
    match error:
        case ExceptionGroup():
            return api_error_for(error.exceptions[0])
        case ApiError():
            return error
        case BudgetSpentError():
            log.warning("A request was refused: %s", error)
            message = "The server's budget is spent. Its owner must start it with a new one."
            return ApiError(message, HTTPStatus.PAYMENT_REQUIRED, "insufficient_quota")
        case PipelineClosedError():
            log.warning("A request was refused: %s", error)
            return ApiError(str(error), HTTPStatus.SERVICE_UNAVAILABLE, "model_closed")
        case InputError():
            return ApiError(str(error))
        case TensorbidError():
            log.warning("A request failed: %s", error)
            return ApiError(str(error), HTTPStatus.BAD_GATEWAY, "model_failed")
    log.error("A request failed.", exc_info=error)
    return ApiError("The server failed. Its log has the cause.", HTTPStatus.INTERNAL_SERVER_ERROR)
