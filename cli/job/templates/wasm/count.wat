;; Prints the number of words on stdin. It is WebAssembly text, so it needs no compiler.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  ;; Bytes 0 to 7 say where a buffer is and how long, and 8 gets the count that was moved.
  (memory (export "memory") 1)

  (func $fill (result i32)
    (i32.store (i32.const 0) (i32.const 1024))
    (i32.store (i32.const 4) (i32.const 32768))
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)))
    (i32.load (i32.const 8)))

  (func $print (param $number i32) (local $at i32)
    (i32.store8 (local.tee $at (i32.const 63)) (i32.const 10))
    (loop $digit
      (local.set $at (i32.sub (local.get $at) (i32.const 1)))
      (i32.store8 (local.get $at)
        (i32.add (i32.const 48) (i32.rem_u (local.get $number) (i32.const 10))))
      (br_if $digit (local.tee $number (i32.div_u (local.get $number) (i32.const 10)))))
    (i32.store (i32.const 0) (local.get $at))
    (i32.store (i32.const 4) (i32.sub (i32.const 64) (local.get $at)))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))

  (func (export "_start")
    (local $size i32) (local $at i32) (local $words i32) (local $was i32) (local $is i32)
    (loop $chunk
      (if (local.tee $size (call $fill))
        (then
          (local.set $at (i32.const 0))
          (loop $byte
            (local.set $is (i32.gt_u (i32.load8_u offset=1024 (local.get $at)) (i32.const 32)))
            (local.set $words
              (i32.add (local.get $words) (i32.gt_u (local.get $is) (local.get $was))))
            (local.set $was (local.get $is))
            (local.set $at (i32.add (local.get $at) (i32.const 1)))
            (br_if $byte (i32.lt_u (local.get $at) (local.get $size))))
          (br $chunk))))
    (call $print (local.get $words))))
