// RUN: layline-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{unknown setting 'width'}}
cpu.loops <width = 4> @kernel(%x: tensor<4x16xf32>) {
  %y = nn.softmax %x axes [1] : tensor<4x16xf32> -> tensor<4x16xf32>
  cpu.return %y : tensor<4x16xf32>
}

// -----

// expected-error @+1 {{'rows' must be an integer from 1 to 32}}
cpu.gemm <column_loop = 1, rows = 99, vectors = 1, depth = 8> @kernel(%x: tensor<4x16xf32>) {
  %y = nn.softmax %x axes [1] : tensor<4x16xf32> -> tensor<4x16xf32>
  cpu.return %y : tensor<4x16xf32>
}

// -----

// expected-error @+1 {{the setting 'keys' is missing}}
cpu.attention <rows = 6, vectors = 4> @kernel(%x: tensor<4x16xf32>) {
  %y = nn.softmax %x axes [1] : tensor<4x16xf32> -> tensor<4x16xf32>
  cpu.return %y : tensor<4x16xf32>
}

// -----

// expected-error @+1 {{the kind must be one of}}
cpu.gemm middle <column_loop = 1, rows = 1, vectors = 1, depth = 8> @kernel(%x: tensor<4x16xf32>) {
  %y = nn.softmax %x axes [1] : tensor<4x16xf32> -> tensor<4x16xf32>
  cpu.return %y : tensor<4x16xf32>
}

// -----

// expected-error @+1 {{must end in cpu.return}}
cpu.loops <> @kernel(%x: tensor<4x16xf32>) {
  nn.yield %x : tensor<4x16xf32>
}
