#loc2 = loc("<stdin>":1:17)
module {
  func.func @main(%arg0: tensor<2xf32> loc("<stdin>":1:17)) -> tensor<2xf32> {
    %0 = "sw.softmax"(%arg0) : (tensor<2xf32>) -> tensor<2xf32> loc(#loc3)
    %cst = arith.constant dense<"0x4992244992244992244992244992244992244992244992244992244992244992"> : tensor<16x16xi1> loc(#loc4)
    %cst_0 = arith.constant dense<"0x83C16030180C0683C16030180C068301"> : tensor<121xi1> loc(#loc5)
    %cst_1 = arith.constant dense<"0x08090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F000102030405060708090A0B0C0D0E0F0001020304050607"> : tensor<128xi4> loc(#loc6)
    return %0 : tensor<2xf32> loc(#loc7)
  } loc(#loc1)
} loc(#loc)
#loc = loc("<stdin>":0:0)
#loc1 = loc("<stdin>":1:1)
#loc3 = loc("<stdin>":2:8)
#loc4 = loc("<stdin>":3:9)
#loc5 = loc("<stdin>":4:9)
#loc6 = loc("<stdin>":5:9)
#loc7 = loc("<stdin>":6:3)

